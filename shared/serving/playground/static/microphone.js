// The microphone, which is held for the length of one piece of work and then always released.
import { byId } from "./dom.js";
import { untilStopped } from "./runs.js";

const UNAVAILABLE = "The microphone is not available. It needs your permission, and HTTPS or localhost.";
const SOURCES = ["sources", "sample", "record", "live", "undo", "saved"]; // all that could replace the audio
let finish = null; // ends the use in progress

export const microphoneInUse = () => finish !== null;

const release = (stream) => stream?.getTracks().forEach((track) => track.stop());

// Calls `work(stream, finished)`. The promise `finished` resolves at a press of `button`, or of Stop.
export async function withMicrophone(button, busyLabel, { signal, atStop }, work) {
  const label = button.textContent;
  const asked = Promise.resolve(navigator.mediaDevices?.getUserMedia({ audio: true })).catch(() => null);
  finish = () => {}; // there is nothing to finish while the browser asks for permission
  for (const id of SOURCES) byId(id).disabled = id !== button.id;
  try {
    const stream = await untilStopped(asked, signal);
    if (!stream) throw new Error(UNAVAILABLE);
    const finished = new Promise((resolve) => (finish = stream.getTracks()[0].onended = resolve));
    atStop(finish);
    Object.assign(button, { textContent: busyLabel, className: "listening" });
    finished.then(() => atStop(null));
    return await work(stream, finished.then(() => release(stream)));
  } finally {
    asked.then(release); // also if permission comes only after Stop
    finish = null;
    Object.assign(button, { textContent: label, className: "" });
    for (const id of SOURCES) byId(id).disabled = false;
  }
}

export function onMicrophoneButton(button, begin) {
  button.onclick = ({ detail: clicks }) => {
    if (clicks > 1) return; // the second half of a double click would undo the first
    if (finish) finish();
    else begin();
  };
}
