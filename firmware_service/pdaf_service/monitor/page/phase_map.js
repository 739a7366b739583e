// The phase and confidence overlays, their legend, and the readout of the cell under the pointer.

import { clamp, formatFixed, formatShift, getElement, resetCanvas, roundUp, setText, showText } from "./display.js";
import { getPointer } from "./windows.js";

const MIN_SCALE_CONFIDENCE = 0.5;
const SCALE_QUANTILE = 0.8;
const MIN_LABELLED_CELL_PX = 32;
const EMPTY_MAP = { shift: [], confidence: [] };
const COLOUR_RAMPS = {
  shift: [[30, 110, 255], [110, 190, 255], [245, 245, 240], [255, 180, 80], [255, 90, 20]],
  confidence: [[90, 20, 120], [50, 100, 170], [30, 170, 150], [120, 215, 90], [250, 235, 60]],
};
const HINTS = {
  shift: "A dot's colour is its cell's shift, and its size is the confidence.",
  confidence: "Cells with too little texture or light have low confidence.",
  none: "",
};

let map = EMPTY_MAP;
let fullScaleShift = 1;

export const getOverlay = () => getElement("overlay").querySelector(":checked").value;

function interpolateColour(ramp, fraction, opacity = 1) {
  const position = clamp(fraction, 0, 1) * (ramp.length - 1);
  const index = Math.min(Math.floor(position), ramp.length - 2);
  const channels = ramp[index].map((value, i) => value + (ramp[index + 1][i] - value) * (position - index));
  return `rgb(${channels.join(" ")} / ${opacity})`;
}

// The scale only grows: one that followed the map would show the noise at focus as defocus.
function growScale() {
  const confidences = map.confidence.flat();
  const magnitudes = map.shift.flat().filter((_, i) => confidences[i] >= MIN_SCALE_CONFIDENCE).map(Math.abs);
  const quantile = magnitudes.sort((a, b) => a - b)[Math.floor(magnitudes.length * SCALE_QUANTILE)] ?? 0;
  if (quantile > fullScaleShift) fullScaleShift = roundUp(quantile);
}

function drawMap() {
  const overlay = getOverlay();
  const { context, width, height } = resetCanvas(getElement("map"));
  drawLegend(map.shift.length ? overlay : "none");
  drawCellReadout();
  const cellHeight = height / map.shift.length;
  context.textAlign = "center";
  context.strokeStyle = "#000a";
  map.shift.forEach((shifts, row) => shifts.forEach((shift, column) => {
    const cellWidth = width / shifts.length;
    const confidence = map.confidence[row][column];
    const [x, y] = [(column + 0.5) * cellWidth, (row + 0.5) * cellHeight];
    if (overlay === "shift") {
      const radius = 0.13 * Math.min(cellWidth, cellHeight) * Math.sqrt(confidence);
      context.fillStyle = interpolateColour(COLOUR_RAMPS.shift, 0.5 + shift / fullScaleShift / 2);
      context.beginPath();
      context.arc(x, y, radius, 0, 2 * Math.PI);
      context.fill();
      context.stroke();
    } else if (overlay === "confidence") {
      context.fillStyle = interpolateColour(COLOUR_RAMPS.confidence, confidence, 0.6 - 0.35 * confidence);
      context.fillRect(x - cellWidth / 2 + 0.5, y - cellHeight / 2 + 0.5, cellWidth - 1, cellHeight - 1);
      if (cellWidth < MIN_LABELLED_CELL_PX) return;
      context.fillStyle = "#fff";
      context.lineWidth = 2.5;
      context.strokeText(formatFixed(confidence, 2), x, y);
      context.fillText(formatFixed(confidence, 2), x, y);
    }
  }));
}

function drawLegend(overlay) {
  getElement("legend").hidden = overlay === "none";
  setText("legend-hint", HINTS[overlay]);
  if (overlay === "none") return;
  const stops = COLOUR_RAMPS[overlay].map((colour) => `rgb(${colour})`);
  getElement("legend-ramp").style.background = `linear-gradient(to right, ${stops})`;
  setText("legend-low", overlay === "shift" ? `−${fullScaleShift}` : "0");
  setText("legend-high", overlay === "shift" ? `+${fullScaleShift}` : "1");
}

function drawCellReadout() {
  const pointer = getOverlay() === "none" ? null : getPointer();
  const selectItem = (list, fraction) => list?.[Math.min(Math.floor(fraction * list.length), list.length - 1)];
  const selectCell = (rows) => pointer && selectItem(selectItem(rows, pointer.y), pointer.x);
  const [shift, confidence] = [selectCell(map.shift), selectCell(map.confidence)];
  showText("cell", shift == null ? "" : `Shift ${formatShift(shift)} · confidence ${formatFixed(confidence, 2)}`);
}

export function showPhaseMap(newMap) {
  map = newMap;
  growScale();
  drawMap();
  if (!map.shift.length && getOverlay() !== "none") setText("legend-hint", "This camera gives no phase map.");
}

/** Also resets the scale, because the next daemon may have another sensor. */
export function clearPhaseMap() {
  [map, fullScaleShift] = [EMPTY_MAP, 1];
  drawMap();
}

getElement("overlay").onchange = drawMap;
for (const type of ["pointermove", "pointerleave"]) getElement("stage").addEventListener(type, drawCellReadout);
new ResizeObserver(drawMap).observe(getElement("stage"));
