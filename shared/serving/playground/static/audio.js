// The audio that the page works on. It is stored with its transcript, so that a reload keeps it.
import { byId, config } from "./dom.js";
import { load } from "./player.js";
import { readAudio, storeAudio, uniqueId } from "./storage.js";

const INVITATION = byId("file-name").textContent;
let audio = null; // its `id` in the storage, its `name` and its `origin`: file, sample or microphone

export const currentAudio = () => audio;

export async function audioFile() {
  const { id, name } = audio ?? {};
  const parts = id ? await readAudio(id) : [];
  return parts.length ? new File(parts, name) : null;
}

export async function showAudio(next = null) {
  audio = next;
  load(null);
  byId("file-name").textContent = next?.name ?? INVITATION;
  byId("credit").hidden = !(next?.origin === "sample" && config.sample?.hasCredit);
  const file = await audioFile();
  if (file && audio === next) load(file, { canSave: next.origin !== "file" });
}

export function useFile(file, origin) {
  const id = uniqueId();
  storeAudio(id, file);
  return showAudio({ id, name: file.name, origin });
}

// Records from now on, and stores each second as it comes. Gives a function that ends the recording.
export function useRecording(stream) {
  const recorder = new MediaRecorder(stream);
  const recording = { id: uniqueId(), name: "recording.webm", origin: "microphone" };
  const stopped = new Promise((resolve) => (recorder.onstop = resolve));
  recorder.ondataavailable = ({ data }) => {
    if (!data.size) return;
    recording.name = `recording.${data.type.match(/\/(\w+)/)?.[1] ?? "webm"}`;
    storeAudio(recording.id, data);
  };
  recorder.start(1000);
  showAudio(recording);
  byId("file-name").textContent = "The microphone is on";
  return async () => {
    recorder.stop(); // harmless if the stream has ended, and stopped it
    await stopped;
    await showAudio(recording);
  };
}
