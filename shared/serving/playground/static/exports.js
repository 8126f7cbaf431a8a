// Copies and downloads the transcript on screen. Only subtitles need the server, which runs no model.
import { post, UNREACHABLE } from "./api.js";
import { addControls } from "./controls.js";
import { byId, config, copy, download, onClick } from "./dom.js";
import { editedTranscript, transcriptName } from "./transcript.js";

const NO_SUBTITLES = `${UNREACHABLE} Subtitles need it, but Copy, .txt and .json do not.`;
const layout = addControls(config.layout, byId("layout"));

function joined(segments, task) {
  const spaced = ({ language }) => task === "translate" || !config.unspacedLanguages.includes(language);
  return segments.map((one) => (spaced(one) && /^\S/.test(one.text) ? ` ${one.text}` : one.text)).join("").trim();
}

// As the server writes it: with speakers, each turn is a line that opens with its speaker's name.
function toText() {
  const { segments, task } = editedTranscript();
  const turns = [];
  for (const segment of segments) {
    if (turns.length && turns.at(-1)[0].speaker === segment.speaker) turns.at(-1).push(segment);
    else turns.push([segment]);
  }
  return turns.map((turn) => (turn[0].speaker ? `${turn[0].speaker}: ` : "") + joined(turn, task)).join("\n");
}

function toJson() {
  const transcript = editedTranscript({ withOldWords: false });
  return JSON.stringify({ text: joined(transcript.segments, transcript.task), ...transcript }, null, 2);
}

async function toSubtitles(format) {
  try {
    return await post("render", { ...editedTranscript(), response_format: format, ...layout() });
  } catch (error) {
    throw error.message === UNREACHABLE ? new Error(NO_SUBTITLES) : error;
  }
}

const WRITERS = { txt: toText, json: toJson, srt: toSubtitles, vtt: toSubtitles };

onClick(byId("copy"), () => copy(byId("copy"), toText()));
for (const button of byId("exports").querySelectorAll("button[value]")) {
  onClick(button, async () => download(`${transcriptName()}.${button.value}`, await WRITERS[button.value](button.value)));
}
