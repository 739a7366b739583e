// Rolling plots of every frame's shift, confidence, lens code and state, on one time axis.

import { clamp, formatFixed, formatShift, getElement, resetCanvas, roundUp, setText } from "./display.js";

const SPAN_S = 20;
const TICK_S = 5;
const MAX_GAP_S = 1;
const AXIS_PX = 44;
const TITLE_PX = 27;
const STATE_PX = 12;
const TIME_PX = 20;

const canvas = getElement("plots");
const theme = getComputedStyle(document.documentElement);
const getColour = (name) => theme.getPropertyValue(`--${name}`);

const LANES = [
  { key: "shift", title: "Shift", heightFraction: 0.4, format: formatShift, computeRange: computeShiftRange },
  { key: "confidence", title: "Confidence", heightFraction: 0.2, format: (value) => formatFixed(value, 2), computeRange: () => [0, 1] },
  { key: "lens", title: "Lens code", heightFraction: 0.4, format: (value) => formatFixed(value, 0), computeRange: computeLensRange },
];

let samples = [];
let frozen = null;
let pointerPx = null;

const getLiveHistory = () => ({ samples, nowS: performance.now() / 1000 });

function computeShiftRange(values) {
  const limit = roundUp(Math.max(0.5, ...values.map(Math.abs)));
  return [-limit, limit];
}

function computeLensRange(values) {
  if (!values.length) return [0, 100];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const step = roundUp(Math.max((high - low) / 4, 10));
  return [Math.max(Math.ceil(low / step) - 1, 0) * step, (Math.floor(high / step) + 1) * step];
}

function drawLabel(context, text, x, y, align, name = "muted") {
  context.textAlign = align;
  context.fillStyle = getColour(name);
  context.fillText(text, x, y);
}

function fillRectangle(context, x, y, width, height, name = "line") {
  context.fillStyle = getColour(name);
  context.fillRect(Math.round(x), Math.round(y), width, height);
}

function drawLane(context, lane, points, selected, top, bottom, right) {
  const [low, high] = lane.computeRange(points.map((point) => point[lane.key]).filter((value) => value != null));
  const getY = (value) => bottom - ((value - low) / (high - low)) * (bottom - top);
  drawLabel(context, lane.title, AXIS_PX, top - 9, "left", "text");
  if (selected) drawLabel(context, lane.format(selected[lane.key]), right, top - 9, "right", lane.key);
  for (const value of bottom - top > 36 ? [low, (low + high) / 2, high] : [low, high]) {
    fillRectangle(context, AXIS_PX, getY(value), right - AXIS_PX, 1);
    drawLabel(context, String(value).replace("-", "−"), AXIS_PX - 6, getY(value), "right");
  }
  context.beginPath();
  points.forEach((point, i) => {
    if (point[lane.key] == null) return;
    const [y, previousValue] = [getY(point[lane.key]), points[i - 1]?.[lane.key]];
    if (!point.isContiguous || previousValue == null) return context.moveTo(point.x, y);
    if (lane.key === "lens") context.lineTo(point.x, getY(previousValue)); // a command holds until the next
    context.lineTo(point.x, y);
  });
  Object.assign(context, { strokeStyle: getColour(lane.key), lineWidth: 1.5, lineJoin: "round" });
  context.stroke();
}

function drawStates(context, points, selected, top, right) {
  drawLabel(context, "State", AXIS_PX, top - 9, "left", "text");
  if (selected) drawLabel(context, `${selected.state}, frame ${selected.frame}`, right, top - 9, "right", selected.state);
  fillRectangle(context, AXIS_PX, top, right - AXIS_PX, STATE_PX, "page");
  const runs = [];
  points.forEach((point, i) => {
    if (point.isContiguous && i > 0) runs.at(-1).end = point.x;
    if (!point.isContiguous || point.state !== points[i - 1]?.state) runs.push({ ...point, end: point.x });
  });
  // The latest first, so that a scan of a frame or two is not painted over by what follows.
  for (const run of runs.reverse()) {
    fillRectangle(context, run.x, top, Math.max(Math.round(run.end) - Math.round(run.x), 2), STATE_PX, run.state);
  }
}

function drawPlots() {
  const { context, width, height } = resetCanvas(canvas);
  const displayed = frozen ?? getLiveHistory();
  const getX = (ageS) => width - (Math.max(ageS, 0) / SPAN_S) * (width - AXIS_PX);
  const points = displayed.samples
    .filter((sample) => displayed.nowS - sample.timeS <= SPAN_S)
    .map((sample) => ({ ...sample, x: getX(displayed.nowS - sample.timeS) }));
  const selected = pointerPx == null ? null : points.findLast((point) => point.x <= pointerPx);

  const stateTop = height - TIME_PX - STATE_PX;
  const lanesPx = stateTop - TITLE_PX * (LANES.length + 1);
  let bottom = 0;
  for (const lane of LANES) {
    const top = bottom + TITLE_PX;
    bottom = top + lane.heightFraction * lanesPx;
    drawLane(context, lane, points, selected, top, bottom, width);
  }
  drawStates(context, points, selected, stateTop, width);
  for (let ageS = 0; ageS <= SPAN_S; ageS += TICK_S) {
    const [text, align] = ageS ? [`−${ageS} s`, "center"] : [frozen ? "frozen" : "now", "right"];
    drawLabel(context, text, getX(ageS), height - 7, align);
  }
  if (selected) fillRectangle(context, clamp(selected.x, AXIS_PX, width - 1), TITLE_PX, 1, stateTop + STATE_PX - TITLE_PX, "muted");
}

/** Each sample has a frame's fields, and `timeS` on the page's clock. */
export function addSamples(newSamples) {
  for (const sample of newSamples) {
    samples.push({ ...sample, isContiguous: sample.timeS - samples.at(-1)?.timeS < MAX_GAP_S });
  }
  const { nowS } = getLiveHistory();
  samples = samples.filter((sample) => nowS - sample.timeS <= SPAN_S);
  if (!frozen) drawPlots();
}

canvas.onpointermove = canvas.onpointerdown = (event) => {
  pointerPx = event.offsetX;
  drawPlots();
};
canvas.onpointerleave = (event) => {
  if (event.pointerType === "mouse") pointerPx = null;
  drawPlots();
};
getElement("freeze").onclick = () => {
  frozen = frozen ? null : { ...getLiveHistory(), samples: [...samples] };
  pointerPx = null;
  setText("freeze", frozen ? "Unfreeze" : "Freeze");
  drawPlots();
};
new ResizeObserver(drawPlots).observe(canvas);
