// One run at a time, with its status, its progress and the Stop button.
import { byId, percent, say, sayError } from "./dom.js";
import { follower } from "./follow.js";

let current = null; // the AbortController of the run in progress
let finish = null; // what the next press of Stop does in place of aborting the run
let ended = null; // settles when the last run has

export const isRunning = () => current !== null;

// Gives a promise, for a caller that must wait until the run has tidied up.
export function stop() {
  current?.abort();
  return ended;
}

// Settles as `promise` does, but fails as soon as the run is stopped.
export function untilStopped(promise, signal) {
  return new Promise((resolve, reject) => {
    promise.then(resolve, reject);
    signal.throwIfAborted();
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}

// With no share, the bar shows that work goes on, but not how much is left.
function showProgress(share) {
  if (share === undefined) byId("progress").removeAttribute("value");
  else byId("progress").value = share;
  byId("percent").textContent = share === undefined ? "" : percent(share);
}

function showBusy(busy) {
  if (!busy && document.activeElement === byId("stop")) byId("go").focus({ preventScroll: true });
  byId("stop").hidden = byId("progress").hidden = !busy;
  byId("go").ariaDisabled = busy; // `disabled` would take the keyboard's focus away
  showProgress();
}

async function run(work) {
  finish = null;
  const own = (current = new AbortController());
  const started = performance.now();
  const grew = follower();
  function report(status, share) {
    if (current !== own) return;
    if (byId("status").textContent !== status) say("status", status); // or it is read out again
    showProgress(share);
  }
  const atStop = (action) => (finish = action);
  say("error", "");
  showBusy(true);
  report("Working…");
  grew();
  let [status, failure] = ["", null];
  try {
    const remark = (await work({ signal: own.signal, report, grew, atStop })) ?? "";
    status = `Done in ${((performance.now() - started) / 1000).toFixed(1)} s. ${remark}`;
  } catch (error) {
    if (own.signal.aborted) status = "Stopped.";
    else failure = error;
  }
  if (current !== own) return;
  current = null;
  showBusy(false);
  say("status", status);
  if (failure) sayError(failure);
  else grew();
}

// Replaces the run in progress. `work` may give a remark for the status line.
export function start(work) {
  stop();
  ended = run(work);
}

byId("stop").onclick = ({ detail: clicks }) => {
  if (clicks > 1) return; // it would stop the transcription that a finished recording starts
  (finish ?? stop)();
  finish = null;
};
