// Polls the daemon while the page is visible, and reports faults and outages.

import { Refusal, fetchImage, fetchPhaseMap, streamUpdates } from "./api.js";
import { showSettings } from "./controls.js";
import { UNKNOWN, formatDistance, formatFixed, formatShift, getElement, setText } from "./display.js";
import { getMagnifierCentre, isMagnifierOn, markImageStale, showCrop, showImage } from "./image.js";
import { clearPhaseMap, getOverlay, showPhaseMap } from "./phase_map.js";
import { addSamples } from "./plots.js";
import { detectRestart } from "./restart.js";
import { showWindows } from "./windows.js";

const RECONNECT_INTERVAL_MS = 700;
const RETRY_INTERVAL_MS = 250;
const FAULT_ALERTS = {
  camera: ["Camera fault.", "No frames are arriving. Check the camera's cable."],
  frames: ["Frame fault.", "The camera's frames are corrupt. Check its cable and the module's name."],
  lens: ["Lens fault.", "The lens does not answer. Check its cable and its power."],
};
const STANDBY_ALERT = ["Standby.", "The daemon has released the camera."];
const VIDEO_ALERT = ["Video output has failed.", "The daemon keeps retrying, and its log gives the cause."];
const OUTAGES_BY_HTTP_STATUS = {
  401: ["No access", "This address lacks the monitor's current key"],
  429: ["Too many pages", "The monitor is full"],
  502: ["No daemon", "Waiting for the daemon"],
};

let isConnected = false;
let imageCount = 0;
let previousCounts = null;
let videoState = "off";

const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

function showAlert(title = "", text = "") {
  getElement("alert").hidden = !title;
  getElement("leave-standby").hidden = title !== STANDBY_ALERT[0];
  setText("alert-title", title);
  setText("alert-text", text);
}

function selectAlert(status) {
  if (status.state === "standby") return STANDBY_ALERT;
  return FAULT_ALERTS[status.fault] ?? (videoState === "failed" ? VIDEO_ALERT : []);
}

/** `update` is null while there is no daemon. */
function showUpdate(update, linkText) {
  const status = update?.status;
  isConnected = Boolean(update);
  document.body.dataset.link = isConnected ? "up" : "down";
  setText("link", linkText);
  getElement("state").dataset.state = status?.state ?? "";
  setText("state", status?.state ?? UNKNOWN);
  setText("distance", formatDistance(status?.dioptres));
  setText("lens", formatFixed(status?.lens, 0));
  setText("shift", formatShift(status?.shift));
  setText("confidence", formatFixed(status?.confidence, 2));
  showSettings(update);
  showWindows(update);
}

function showCounters({ identity, counters, media, status, time_s: timeS }) {
  const { module, controller, version } = identity;
  const source = status.source === "contrast" ? " · focusing by contrast" : "";
  setText("identity", `${module ?? "no camera"} · ${controller} controller${source} · version ${version}`);
  const counts = { frames: counters.frames, images: imageCount, timeS };
  const formatRate = (key) => {
    const increase = counts[key] - previousCounts?.[key];
    return `${formatFixed(increase >= 0 ? increase / (timeS - previousCounts.timeS) : null, 0)} fps`;
  };
  const [medianMs, p99Ms] = counters.loop_us.map((latencyUs) => formatFixed(latencyUs / 1000, 1));
  const metrics = {
    Camera: formatRate("frames"),
    Display: formatRate("images"),
    "Frame to move": `${medianMs} ms, p99 ${p99Ms} ms`,
    Dropped: counters.dropped,
    Corrupt: counters.corrupt,
    Faults: counters.faults,
    "Lens retries": counters.retries,
    Video: media.video === "off" ? "off" : `${media.video}, ${media.video_dropped} dropped`,
  };
  [previousCounts, videoState] = [counts, media.video];
  getElement("counters").replaceChildren(...Object.entries(metrics).map(([name, value]) => {
    const item = document.createElement("span");
    item.append(`${name} `, Object.assign(document.createElement("b"), { textContent: value }));
    return item;
  }));
}

function showDisconnected(linkText) {
  showUpdate(null, linkText);
  markImageStale("Not live");
  clearPhaseMap();
  addSamples([]);
  previousCounts = null;
  getElement("counters").replaceChildren();
}

function showOutage(error) {
  if (error instanceof Refusal) {
    const [linkText, title] = OUTAGES_BY_HTTP_STATUS[error.status] ?? ["Refused", "The monitor refused"];
    showDisconnected(linkText);
    showAlert(`${title}:`, `${error.message}.`);
  } else {
    showDisconnected("No monitor");
    showAlert("The monitor cannot be reached.", "Check that pdaf monitor is running, and the ssh tunnel if you use one.");
  }
}

async function followUpdates() {
  let clockOffsetS = Infinity;
  for await (const update of streamUpdates()) {
    if (document.hidden) return showDisconnected("Paused");
    const { status } = update;
    // The update with the lowest latency gives the best estimate of the monitor's clock.
    clockOffsetS = Math.min(clockOffsetS, performance.now() / 1000 - update.time_s);
    // A fault sends no frame events, but belongs on the plot.
    const frames = status.state === "fault" ? [...update.frames, { ...status, time_s: update.time_s }] : update.frames;
    addSamples(frames.map((frame) => ({ ...frame, timeS: frame.time_s + clockOffsetS })));
    if (update.counters) showCounters(update);
    showUpdate(update, "Live");
    showAlert(...selectAlert(status));
    detectRestart(update);
  }
}

const isLive = () => isConnected && !document.hidden;

// Each poll has one request outstanding, so a slow link gets fewer images and never old ones.
async function pollImages() {
  let request = isLive() && fetchImage();
  while (request) {
    const jpeg = await request;
    if (!isLive()) return;
    // The next frame is requested before this one is decoded. Its error is thrown by the await above.
    request = fetchImage();
    request.catch(() => {});
    await showImage(jpeg);
    imageCount += 1;
  }
}

async function pollPhaseMaps() {
  while (isLive() && getOverlay() !== "none") {
    const map = await fetchPhaseMap();
    if (isConnected) showPhaseMap(map);
  }
}

async function pollCrops() {
  while (isLive() && isMagnifierOn()) {
    const centre = getMagnifierCentre();
    await showCrop(await fetchImage(centre), centre);
  }
}

async function repeatTask(runTask, handleError, intervalMs) {
  for (;;) {
    if (!document.hidden) await runTask().catch(handleError);
    await sleep(intervalMs);
  }
}

// A restarted monitor's URL differs only in its key, and a change of fragment loads nothing.
window.onhashchange = () => location.reload();
repeatTask(followUpdates, showOutage, RECONNECT_INTERVAL_MS);
repeatTask(pollImages, (error) => isConnected && markImageStale(`No image: ${error.message}`), RETRY_INTERVAL_MS);
repeatTask(pollPhaseMaps, clearPhaseMap, RETRY_INTERVAL_MS);
repeatTask(pollCrops, () => (getElement("magnifier").hidden = true), RETRY_INTERVAL_MS);
