// The focus and capture controls. They display the daemon's settings, which any host may change.

import { fetchStill } from "./api.js";
import { formatFixed, getElement, setText, showText } from "./display.js";
import { bindNumbers, isInvalid, setNumber } from "./inputs.js";
import { isUpdateStale, sendRequests, showError, showToast } from "./requests.js";

const OBJECT_URL_LIFETIME_MS = 60_000;

let isCapturing = false;

function bindChoice(id) {
  getElement(id).onchange = ({ target }) => sendRequests(`${id.toUpperCase()} ${target.value}`);
}

function bindSwitch(id, onRequest, offRequest) {
  getElement(id).onchange = ({ target }) => sendRequests(target.checked ? onRequest : offRequest);
}

function bindButton(id, request) {
  getElement(id).onclick = () => sendRequests(request);
}

function setChoice(id, value) {
  for (const input of getElement(id).querySelectorAll("input")) input.checked = input.value === value;
}

const isContinuous = () => getElement("mode").querySelector(":checked")?.value === "continuous";

// Continuous mode refuses a move. With "manual", the mode changes only if the move is accepted.
const moveLens = (target) => sendRequests(`MOVE ${target}${isContinuous() ? " manual" : ""}`);

async function captureStill() {
  if (isCapturing) return;
  isCapturing = true;
  setText("capture", "Capturing…");
  try {
    const file = await fetchStill(getElement("still-format").value, getElement("focus-first").checked);
    const href = URL.createObjectURL(file);
    Object.assign(document.createElement("a"), { href, download: file.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
    showToast(`Downloaded ${file.name}.`, true);
  } catch (error) {
    showError(error);
  }
  isCapturing = false;
  setText("capture", "Capture");
}

["mode", "speed", "range", "priority"].forEach(bindChoice);
bindSwitch("low-sensitivity", "SENSITIVITY low", "SENSITIVITY normal");
bindSwitch("pause", "PAUSE immediate", "PAUSE resume");
bindSwitch("track", "TRACK on", "TRACK off");
bindButton("trigger", "TRIGGER");
bindButton("save", "SAVE");
bindButton("leave-standby", "STANDBY off");
bindNumbers(["code"], (code) => moveLens(`code ${code.toFixed(0)}`));
bindNumbers(["transition"], (seconds) => sendRequests(`TRANSITION ${seconds.toFixed(3)}`));
bindNumbers(["hold"], (seconds) => sendRequests(`HOLD ${seconds.toFixed(3)}`));
// A far limit beyond the near one is kept as typed, because the near limit may be typed next.
const discardLimitEdits = bindNumbers(
  ["far", "near"],
  (far, near) => far <= near && sendRequests(`LIMITS ${far.toFixed(3)} ${near.toFixed(3)}`),
);
getElement("default-limits").onclick = () => {
  discardLimitEdits();
  sendRequests("LIMITS default");
};
getElement("slider").oninput = ({ target }) => moveLens(`dioptres ${target.valueAsNumber.toFixed(3)}`);
// Continuous mode is paused instead, which the page shows and the user can undo.
getElement("cancel").onclick = () => sendRequests(isContinuous() ? "PAUSE immediate" : "CANCEL");
getElement("capture").onclick = captureStill;

function describeStoppedMode({ status, settings }) {
  if (status.mode !== "continuous") return "";
  if (settings.pause !== "resume") return "Continuous focus is paused.";
  return status.state === "idle" ? "Continuous focus is stopped. Focus now restarts it." : "";
}

/** `update` is null while there is no daemon. */
export function showSettings(update) {
  // Not the disabled attribute, which would take the keyboard focus from the control that has it.
  getElement("controls").ariaDisabled = String(!update);
  setText("dioptres", `${formatFixed(update?.status.dioptres, 2)} D`);
  showText("mode-note", update ? describeStoppedMode(update) : "");
  showText("tracking-note", update?.tracking.subject === "lost" ? "Subject lost." : "");
  getElement("limits-note").hidden = !isInvalid("far");
  if (!update || isUpdateStale()) return;

  const { status, settings } = update;
  setChoice("mode", status.mode);
  setChoice("speed", settings.speed);
  setChoice("range", settings.range);
  // Assigning an equal value would move the highlight in an open list.
  if (getElement("priority").value !== settings.priority) getElement("priority").value = settings.priority;
  getElement("low-sensitivity").checked = status.sensitivity === "low";
  getElement("pause").checked = settings.pause !== "resume";
  getElement("track").checked = settings.track;
  const [far, near] = status.limits ?? [];
  setNumber("far", far);
  setNumber("near", near);
  setNumber("code", status.lens);
  setNumber("transition", settings.transition_s);
  setNumber("hold", settings.hold_s);
  if (status.lens != null) {
    Object.assign(getElement("slider"), { min: far, max: near, value: status.dioptres });
  }
}
