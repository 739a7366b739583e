// The queue of control requests, and the toast that reports their results.

import { Refusal, postControl } from "./api.js";
import { getElement, showText } from "./display.js";

const TOAST_DURATION_MS = 6000;
// An update that was in transit when a request was answered still has the old settings.
const STALE_UPDATE_MS = 400;

const queue = new Map();
let isSending = false;
let staleUntilMs = 0;
let toastTimer;

export function showToast(text, isSuccess = false) {
  showText("toast", text);
  getElement("toast").classList.toggle("success", isSuccess);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => showText("toast", ""), TOAST_DURATION_MS);
}

export function showError(error) {
  showToast(error instanceof Refusal ? `Not done: ${error.message}.` : "The monitor did not answer.");
}

/** Whether the latest update may predate this page's requests. */
export const isUpdateStale = () => isSending || performance.now() < staleUntilMs;

/** Sends requests in order, and stops at a refusal. A request replaces a queued one of its verb. */
export async function sendRequests(...requests) {
  for (const request of requests) {
    const verb = request.split(" ")[0];
    queue.delete(verb);
    queue.set(verb, request);
  }
  if (isSending) return;
  isSending = true;
  try {
    for (const [verb, request] of queue) {
      queue.delete(verb);
      const reply = await postControl(request);
      if (verb === "SAVE") showToast(`Saved ${reply.replace("file=", "")} in the recordings directory.`, true);
    }
  } catch (error) {
    queue.clear();
    showError(error);
  }
  isSending = false;
  staleUntilMs = performance.now() + STALE_UPDATE_MS;
}
