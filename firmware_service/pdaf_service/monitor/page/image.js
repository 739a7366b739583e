// The camera's image, with focus peaking and the 1:1 magnifier.

import { getElement, showText } from "./display.js";
import { markSharpEdges } from "./peaking.js";
import { getPointer, getSelectedCentre } from "./windows.js";

const stage = getElement("stage");

/** Resizing clears a canvas, so it is done only when the size changes. */
function getSizedContext(id, { width, height }) {
  const canvas = getElement(id);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  return canvas.getContext("2d", { willReadFrequently: true });
}

async function drawJpeg(id, jpeg) {
  const bitmap = await createImageBitmap(jpeg);
  const context = getSizedContext(id, bitmap);
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  return context;
}

/** `jpeg` is an empty Blob if the camera gives no image. */
export async function showImage(jpeg) {
  stage.classList.remove("stale");
  showText("stage-note", jpeg.size ? "" : "This camera gives no image");
  getElement("image").hidden = !jpeg.size;
  const hasPeaking = jpeg.size > 0 && getElement("show-peaking").checked;
  if (jpeg.size) {
    const context = await drawJpeg("image", jpeg);
    const { width, height } = context.canvas;
    stage.style.setProperty("--aspect-ratio", width / height);
    if (hasPeaking) {
      const marks = markSharpEdges(context.getImageData(0, 0, width, height));
      getSizedContext("peaking", marks).putImageData(marks, 0, 0);
    }
  }
  getElement("peaking").hidden = !hasPeaking;
}

/** Dims the last image, so that it is not mistaken for a live one. */
export function markImageStale(reason) {
  stage.classList.add("stale");
  showText("stage-note", reason);
}

export const isMagnifierOn = () => getElement("show-magnifier").checked;

export const getMagnifierCentre = () => getPointer() ?? getSelectedCentre();

/** Shows the crop around `centre`, on the other side of the image from it. */
export async function showCrop(jpeg, centre) {
  if (jpeg.size) await drawJpeg("crop", jpeg);
  getElement("magnifier").dataset.side = centre.x > 0.6 ? "left" : "right";
  getElement("magnifier").hidden = !jpeg.size || !isMagnifierOn();
}

getElement("show-magnifier").onchange = () => (getElement("magnifier").hidden = true);
