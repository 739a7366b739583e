// HTTP requests to the monitor, which forwards them to the daemon.

// Longer than the monitor's own timeouts, so that expiry means that the monitor is unreachable.
const TIMEOUT_MS = 12_000;
const CAPTURE_TIMEOUT_MS = 300_000;

/** A refusal by the monitor or the daemon, as opposed to a network failure. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function callApi(path, options) {
  const response = await fetch(`api/${path}`, {
    headers: { Authorization: `Bearer ${location.hash.slice(1)}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...options,
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

export const fetchPhaseMap = async () => (await callApi("phase-map")).json();

/** Returns the next frame as a JPEG, or its 1:1 crop at `centre`. Empty if there is no image. */
export async function fetchImage(centre) {
  const query = centre ? `?x=${centre.x.toFixed(4)}&y=${centre.y.toFixed(4)}` : "";
  return (await callApi(`image${query}`)).blob();
}

/** Sends a request of the native protocol, and returns the text after its OK. */
export async function postControl(request) {
  const response = await callApi("control", { method: "POST", body: request });
  return (await response.json()).reply;
}

/** Returns a full-size still as a File. */
export async function fetchStill(format, focusFirst) {
  const response = await callApi("capture", {
    method: "POST",
    body: focusFirst ? `${format} focus` : format,
    signal: AbortSignal.timeout(CAPTURE_TIMEOUT_MS),
  });
  const [, name] = response.headers.get("Content-Disposition").match(/"(.+)"/);
  return new File([await response.blob()], name);
}

/** Yields updates until the caller stops. It ends only by throwing. */
export async function* streamUpdates() {
  const aborter = new AbortController();
  const startWatchdog = () => setTimeout(() => aborter.abort(), TIMEOUT_MS);
  let watchdog = startWatchdog();
  try {
    const response = await callApi("updates", { signal: aborter.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let partialLine = "";
    for (;;) {
      const { done, value } = await reader.read();
      if (done) throw new Error("the monitor closed the connection");
      clearTimeout(watchdog);
      watchdog = startWatchdog();
      const lines = (partialLine + value).split("\n");
      partialLine = lines.pop();
      for (const update of lines.map((line) => JSON.parse(line))) {
        if (update.lost) throw new Refusal(502, update.lost);
        yield update;
      }
    }
  } finally {
    clearTimeout(watchdog);
    aborter.abort();
  }
}
