// Focus peaking: marks the edges that are sharp, whatever their contrast.

const MIN_STEP = 20;
// Across a sharp edge, the step over 2 pixels is most of the step over 6. Across a ramp it is a third.
const MIN_STEP_RATIO = 0.7;
const MARGIN_PX = 3;
const MARK_COLOUR = new Uint32Array(Uint8Array.of(255, 32, 200, 255).buffer)[0];

/** Returns an ImageData that is transparent except on the sharp edges of `image`. */
export function markSharpEdges({ data, width, height }) {
  const luma = new Uint8Array(width * height);
  for (let i = 0; i < luma.length; i++) luma[i] = (data[4 * i] + 2 * data[4 * i + 1] + data[4 * i + 2]) >> 2;
  const isSharp = (i, stride) => {
    const step = Math.abs(luma[i + stride] - luma[i - stride]);
    if (step < MIN_STEP) return false;
    return step >= MIN_STEP_RATIO * Math.abs(luma[i + MARGIN_PX * stride] - luma[i - MARGIN_PX * stride]);
  };
  const marks = new ImageData(width, height);
  const pixels = new Uint32Array(marks.data.buffer);
  for (let y = MARGIN_PX; y < height - MARGIN_PX; y++) {
    for (let i = y * width + MARGIN_PX; i < (y + 1) * width - MARGIN_PX; i++) {
      if (isSharp(i, 1) || isSharp(i, width)) pixels[i] = MARK_COLOUR;
    }
  }
  return marks;
}
