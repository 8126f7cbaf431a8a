// The audio player, which can play one line of the transcript.
import { byId } from "./dom.js";

const player = byId("player");
let pauseAt = Infinity;

// `canSave` offers the audio as a download, for a user who does not have the file.
export function load(file, { canSave = false } = {}) {
  URL.revokeObjectURL(player.src);
  if (file) player.src = URL.createObjectURL(file);
  else player.pause();
  player.hidden = !file;
  byId("unplayable").hidden = true;
  Object.assign(byId("save-audio"), { href: player.src, download: file?.name, hidden: !canSave });
}

export function play(start = 0, end = Infinity) {
  if (player.hidden) return;
  player.currentTime = start;
  pauseAt = end;
  player.play().catch(() => {}); // the error event says so if the file is at fault
}

function showUnplayable() {
  player.hidden = true;
  byId("unplayable").hidden = false;
}

player.onerror = showUnplayable;
// Of a video whose sound it cannot decode, a browser plays the picture alone, and gives no error.
player.onloadeddata = () => (player.mozHasAudio ?? player.captureStream?.().getAudioTracks().length ?? true) || showUnplayable();
player.ontimeupdate = () => player.currentTime >= pauseAt && player.pause();
player.onpause = () => (pauseAt = Infinity);
