// Detects a restart of the daemon, lists the settings that it reset, and offers to restore them.

import { getElement, setText } from "./display.js";
import { sendRequests } from "./requests.js";
import { formatWindowsRequest } from "./windows.js";

let previous = null;
let restoreRequests = [];

/** Returns the request that sets each setting of `update`, by name, in the order to send them. */
function listSettingRequests({ status, settings, windows }) {
  return {
    sensitivity: `SENSITIVITY ${status.sensitivity}`,
    speed: `SPEED ${settings.speed}`,
    range: `RANGE ${settings.range}`,
    transition: `TRANSITION ${settings.transition_s}`,
    hold: `HOLD ${settings.hold_s}`,
    priority: `PRIORITY ${settings.priority}`,
    limits: `LIMITS ${status.limits?.join(" ") ?? "default"}`,
    windows: formatWindowsRequest(windows),
    tracking: `TRACK ${settings.track ? "on" : "off"}`,
    mode: `MODE ${status.mode}`,
    pause: `PAUSE ${settings.pause}`,
    ...(status.mode === "manual" && status.lens != null && { "lens position": `MOVE code ${status.lens}` }),
  };
}

function showRestart(before, after) {
  const names = Object.keys(before).filter((name) => before[name] !== after[name]);
  // A second restart must not discard the offer from the first.
  if (!names.length && !getElement("restart").hidden) return;
  restoreRequests = names.map((name) => before[name]);
  setText("restart-text", names.length ? `These settings were reset: ${names.join(", ")}.` : "No setting changed.");
  getElement("restore").hidden = !names.length;
  getElement("restart").hidden = false;
}

function dismissNotice() {
  getElement("restart").hidden = true;
  getElement("stage").focus({ preventScroll: true });
}

/** Call with every update. The first of each connection has `start_bounds_s`. */
export function detectRestart(update) {
  const requests = listSettingRequests(update);
  const startBoundsS = update.start_bounds_s ?? previous.startBoundsS;
  if (previous && startBoundsS[0] > previous.startBoundsS[1]) showRestart(previous.requests, requests);
  previous = { requests, startBoundsS };
}

getElement("dismiss").onclick = dismissNotice;
getElement("restore").onclick = () => {
  sendRequests(...restoreRequests);
  dismissNotice();
};
