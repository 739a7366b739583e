// The focus windows and subjects: drawing them, and editing them by pointer, keyboard and button.
// A rectangle is [x, y, width, height], in fractions of the image.

import { clamp, formatDistance, getElement } from "./display.js";
import { bindNumbers, setNumber } from "./inputs.js";
import { isUpdateStale, sendRequests, showToast } from "./requests.js";

const MAX_WINDOW_COUNT = 10;
const CLICK_SIDE = 0.2;
const MIN_SIDE = 0.06;
const MIN_DRAG_PX = 10;
const KEY_STEP = 0.05;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const stage = getElement("stage");
let latestUpdate = null;
let windows = [];
let selectedIndex = 0;
let pointer = null;
let dragStart = null;

/** The pointer's position in fractions of the image, or null if it is elsewhere. */
export const getPointer = () => pointer;

function centreRectangle(x, y, width, height) {
  return [clamp(x - width / 2, 0, 1 - width), clamp(y - height / 2, 0, 1 - height), width, height];
}

const getCentre = ([x, y, width, height]) => ({ x: x + width / 2, y: y + height / 2 });

const getTrackedRectangle = () => (isUpdateStale() ? null : latestUpdate?.tracking.window);

const getSelectedRectangle = () => getTrackedRectangle() ?? windows[selectedIndex]?.window ?? [0, 0, 1, 1];

export const getSelectedCentre = () => getCentre(getSelectedRectangle());

/** Returns the request for `entries`, in thousandths without leading zeros, so that ten fit a line. */
export function formatWindowsRequest(entries) {
  const words = entries.map(({ window: [x, y, width, height], weight }) => {
    const [left, top] = [x, y].map((start) => Math.min(Math.round(1000 * start), 999));
    const getLength = (start, end) => clamp(Math.round(1000 * end) - start, 1, 1000 - start);
    const sides = [left, top, getLength(left, x + width), getLength(top, y + height)];
    return [...sides.map((side) => String(side / 1000).replace("0.", ".")), weight].join(",");
  });
  return `WINDOWS ${words.join(" ")}`;
}

function setWindows(entries, ...laterRequests) {
  windows = entries;
  sendRequests(formatWindowsRequest(entries), ...laterRequests);
  drawWindows();
}

function editSelectedWindow(changes, ...laterRequests) {
  if (!latestUpdate) return;
  setWindows(windows.with(selectedIndex, { ...windows[selectedIndex], ...changes }), ...laterRequests);
}

function getDraggedRectangle() {
  if (!dragStart || !pointer) return null;
  const [width, height] = [Math.abs(pointer.x - dragStart.x), Math.abs(pointer.y - dragStart.y)];
  if (Math.hypot(width * stage.clientWidth, height * stage.clientHeight) < MIN_DRAG_PX) return null;
  const [x, y] = [(pointer.x + dragStart.x) / 2, (pointer.y + dragStart.y) / 2];
  return centreRectangle(x, y, Math.max(width, MIN_SIDE), Math.max(height, MIN_SIDE));
}

function listBoxes() {
  if (!latestUpdate) return [];
  const { status, tracking, subjects } = latestUpdate;
  const [dragged, tracked] = [getDraggedRectangle(), getTrackedRectangle()];
  const boxes = subjects.map(({ box, label, distance_m: distanceM, selected }) => ({
    rectangle: box,
    className: selected ? "subject selected" : "subject",
    label: distanceM == null ? label : `${label} · ${formatDistance(1 / distanceM)}`,
  }));
  if (tracked && !dragged) {
    const isLost = tracking.subject === "lost";
    const state = isLost ? "failed" : status.state;
    return [...boxes, { rectangle: tracked, className: "window tracked", state, label: isLost ? "Lost" : "Tracking" }];
  }
  return boxes.concat(windows.map(({ window, weight }, index) => {
    const isSelected = index === selectedIndex;
    return {
      rectangle: (isSelected && dragged) || window,
      className: isSelected ? "window selected" : "window",
      state: isSelected && dragged ? "" : status.state,
      label: windows.length > 1 ? `${index + 1} ×${weight}` : "",
    };
  }));
}

function drawWindows() {
  selectedIndex = clamp(selectedIndex, 0, Math.max(windows.length - 1, 0));
  const container = getElement("boxes");
  const boxes = listBoxes();
  while (container.childElementCount > boxes.length) container.lastChild.remove();
  boxes.forEach(({ rectangle, className, state = "", label }, index) => {
    const box = container.children[index] ?? container.appendChild(document.createElement("div"));
    const [left, top, width, height] = rectangle.map((side) => `${side * 100}%`);
    Object.assign(box.style, { left, top, width, height });
    Object.assign(box.dataset, { state, label });
    box.className = className;
  });

  const selector = getElement("window-index");
  if (selector.length !== windows.length) {
    selector.replaceChildren(...windows.map((_, index) => new Option(`${index + 1} of ${windows.length}`)));
  }
  if (selector.selectedIndex !== selectedIndex) selector.selectedIndex = selectedIndex;
  setNumber("weight", windows[selectedIndex]?.weight);
  getElement("add-window").ariaDisabled = windows.length >= MAX_WINDOW_COUNT ? "true" : null;
  getElement("remove-window").ariaDisabled = windows.length <= 1 ? "true" : null;
}

function trackPointer(event) {
  const { left, top, width, height } = stage.getBoundingClientRect();
  pointer = { x: clamp((event.clientX - left) / width, 0, 1), y: clamp((event.clientY - top) / height, 0, 1) };
}

stage.onpointerdown = (event) => {
  // A second finger is a pinch, which must not set a window.
  if (!event.isPrimary) dragStart = null;
  if (!event.isPrimary || event.button !== 0 || !latestUpdate) return;
  trackPointer(event);
  dragStart = pointer;
  stage.setPointerCapture(event.pointerId);
};
stage.onpointermove = (event) => {
  trackPointer(event);
  drawWindows();
};
stage.onpointerup = (event) => {
  if (!dragStart) return;
  trackPointer(event);
  const window = getDraggedRectangle() ?? centreRectangle(pointer.x, pointer.y, CLICK_SIDE, CLICK_SIDE);
  dragStart = null;
  editSelectedWindow({ window }, "TRIGGER");
};
stage.onpointerleave = stage.onpointercancel = () => {
  pointer = dragStart = null;
  drawWindows();
};
stage.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter") sendRequests("TRIGGER");
  if (event.key === "Escape") dragStart = null;
  if (!(event.key in ARROW_DIRECTIONS)) return;
  event.preventDefault();
  const [stepX, stepY] = ARROW_DIRECTIONS[event.key].map((direction) => direction * KEY_STEP);
  const rectangle = getSelectedRectangle();
  const [{ x, y }, [, , width, height]] = [getCentre(rectangle), rectangle];
  const window = event.shiftKey
    ? centreRectangle(x, y, clamp(width + stepX, MIN_SIDE, 1), clamp(height - stepY, MIN_SIDE, 1))
    : centreRectangle(x + stepX, y + stepY, width, height);
  editSelectedWindow({ window });
};

getElement("window-index").onchange = ({ target }) => {
  selectedIndex = target.selectedIndex;
  drawWindows();
};
getElement("add-window").onclick = () => {
  if (!latestUpdate) return;
  if (windows.length >= MAX_WINDOW_COUNT) return showToast(`Not done: at most ${MAX_WINDOW_COUNT} windows.`);
  // Staggered, so that no new window hides another.
  const offset = 0.1 + KEY_STEP * windows.length;
  selectedIndex = windows.length;
  setWindows([...windows, { window: centreRectangle(offset, offset, CLICK_SIDE, CLICK_SIDE), weight: 1 }]);
};
getElement("remove-window").onclick = () => {
  if (latestUpdate && windows.length > 1) setWindows(windows.toSpliced(selectedIndex, 1));
};
getElement("default-window").onclick = () => sendRequests("WINDOW default");
bindNumbers(["weight"], (weight) => editSelectedWindow({ weight }));

/** `update` is null while there is no daemon. */
export function showWindows(update) {
  latestUpdate = update;
  if (update && (!isUpdateStale() || !windows.length)) windows = update.windows;
  drawWindows();
}
