// DOM, canvas and number-formatting helpers.

export const UNKNOWN = "–";
const INFINITY_DIOPTRES = 0.02;

export const getElement = (id) => document.getElementById(id);

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Leaves equal text untouched, so that a screen reader does not announce it again. */
export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

/** Shows `text` in the element, or hides the element if `text` is empty. */
export function showText(id, text) {
  getElement(id).hidden = !text;
  setText(id, text);
}

export function formatFixed(value, decimalCount) {
  if (value == null) return UNKNOWN;
  return Number(value.toFixed(decimalCount)).toFixed(decimalCount).replace("-", "−");
}

/** A shift is a few columns on one sensor, and hundreds of grid counts on another. */
export const formatShift = (shift) => formatFixed(shift, Math.abs(shift) < 10 ? 2 : 0);

export function formatDistance(dioptres) {
  if (dioptres == null) return UNKNOWN;
  if (dioptres < INFINITY_DIOPTRES) return dioptres > -INFINITY_DIOPTRES ? "∞" : "Past ∞";
  return dioptres > 1 ? `${formatFixed(100 / dioptres, 1)} cm` : `${formatFixed(1 / dioptres, 1)} m`;
}

/** Returns the smallest axis limit (1, 1.5, 2, 3 or 5 times a power of ten) >= `value`. */
export function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 1.5, 2, 3, 5, 10].find((step) => step * decade >= value);
}

/** Clears the canvas at the screen's resolution. Returns a context that draws in CSS pixels. */
export function resetCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  context.textBaseline = "middle";
  return { context, width, height };
}
