// The page of a speech model: audio from a file, the sample or the microphone, and its transcript.
import { get, stream } from "./api.js";
import { audioFile, currentAudio, showAudio, useFile, useRecording } from "./audio.js";
import { openAiCall, python, shellQuoted, showCalls } from "./calls.js";
import { caption } from "./captions.js";
import { byId, config } from "./dom.js";
import "./exports.js";
import { setUpForm, startSaving } from "./form.js";
import { languageChoices } from "./languages.js";
import { describeLive, liveOptions, lockOptions } from "./live.js";
import { microphoneInUse, onMicrophoneButton, withMicrophone } from "./microphone.js";
import { play } from "./player.js";
import { start } from "./runs.js";
import { addLine, clearTranscript, hasLines, isCorrected, restoreTranscript, transcriptSnapshot } from "./transcript.js";
import { replaceWork } from "./works.js";

const OPENAI_NAMES = {
  transcriptions: ["response_format", "prompt", "temperature", "language", "timestamp_granularities"],
  translations: ["response_format", "prompt", "temperature"],
};
let live = null; // the options of the live session under way

function request({ translate, words, ...options }) {
  const fields = { response_format: "verbose_json", ...(words && { timestamp_granularities: ["word"] }), ...options };
  return { route: translate ? "translations" : "transcriptions", fields };
}

const formFields = (fields) =>
  Object.entries(fields).map(([name, value]) => [Array.isArray(value) ? `${name}[]` : name, String(value)]);

function describe({ route, fields }) {
  if (live) return describeLive(live);
  const name = currentAudio()?.name ?? "recording.mp3";
  const curlName = `"${name.replace(/["\\]/g, "\\$&")}"`; // or curl would read a ; or a , in it
  const curlFields = formFields(fields).map((field) => `--form-string ${shellQuoted(field.join("="))}`);
  const call = openAiCall(`audio.${route}`, fields, OPENAI_NAMES[route], `file=open(${python(name)}, "rb")`);
  showCalls(`v1/audio/${route}`, [`-F ${shellQuoted(`file=@${curlName}`)}`, ...curlFields], [...call, "print(reply.text)"]);
}

function beginTranscript(name, { route, fields }) {
  const language = fields.language ?? (fields.multilingual || fields.languages ? null : config.defaultLanguage);
  const detects = config.detects && (!language || language === "auto");
  clearTranscript({ name, translated: route === "translations", detects });
}

async function run(sent, { signal, report, grew }) {
  const file = await audioFile();
  if (!file) throw new Error("Choose or record some audio first.");
  const body = new FormData();
  for (const field of [["file", file], ["stream", "true"], ...formFields(sent.fields)]) body.append(...field);
  let [begun, reply] = [false, null];

  // The earlier transcript stays until there is something to replace it with.
  function begin() {
    begun = true;
    const change = () => {
      beginTranscript(file.name, sent);
      form.setShown(sent);
    };
    if (hasLines()) replaceWork(change);
    else change();
  }
  function onEvent(event) {
    if (event.type === "transcript.progress") return report("Transcribing…", event.progress);
    if (!begun) begin();
    if (event.type === "transcript.text.done") reply = event;
    if (event.type !== "transcript.text.delta") return;
    addLine(event).finish(undefined, event.language);
    grew();
  }
  const onUpload = (share) => (share < 1 ? report("Uploading…", share) : report("Transcribing…"));
  await stream(`v1/audio/${sent.route}`, body, onEvent, { signal, onUpload });
  if (!reply.text) return "No speech was found.";
  return reply.truncated ? "Some text was cut short at the token limit." : "";
}

function snapshot() {
  const [audio, corrected] = [currentAudio(), isCorrected()];
  const title = audio && `${audio.name}${corrected ? ", corrected" : ""}`;
  return { title, irreplaceable: corrected || audio?.origin === "microphone", audio, transcript: transcriptSnapshot() };
}

function restore({ audio, transcript }) {
  showAudio(audio);
  restoreTranscript(transcript);
}

const controls = config.controls.map((one) => (one.name === "language" ? { ...one, choices: languageChoices() } : one));
const form = setUpForm({ controls, request, describe, run, snapshot, restore });

// Begins a work with the audio that `use` sets, and gives what `use` gives.
function replaceAudio(use) {
  let given;
  replaceWork(() => {
    clearTranscript();
    given = use();
    form.setShown(null);
  });
  return given;
}

// Settles when the player has the file.
function transcribe(file, origin) {
  const loaded = replaceAudio(() => useFile(file, origin));
  form.submit();
  return loaded;
}

async function playSample({ signal }) {
  const audio = await (await get("sample", signal)).blob();
  await transcribe(new File([audio], config.sample.name), "sample");
  play();
}

async function record(context) {
  await withMicrophone(byId("record"), "Finish recording", context, async (microphone, finished) => {
    const endRecording = replaceAudio(() => useRecording(microphone));
    context.report("Recording…");
    await finished;
    await endRecording();
  });
  form.submit();
}

function showLive(options) {
  live = options;
  lockOptions(options);
  form.refresh();
}

// The audio is recorded as well, to be heard again, or transcribed whole with speakers.
async function captionLive(context) {
  const sent = form.now();
  const options = liveOptions(sent);
  await get("v1/models", context.signal); // shows a wrong key, which a refused socket would not
  return withMicrophone(byId("live"), "Finish captions", context, async (microphone, finished) => {
    let endRecording;
    function onListening() {
      endRecording = replaceAudio(() => useRecording(microphone));
      beginTranscript("captions", sent);
    }
    showLive(options);
    try {
      return await caption(microphone, options, { ...context, finished, onListening });
    } finally {
      await endRecording?.();
      showLive(null);
    }
  });
}

byId("file").onchange = ({ target }) => {
  const [chosen] = target.files;
  target.value = ""; // or picking the same file again would be no change
  if (chosen) transcribe(chosen, "file");
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("drop").classList.toggle("over", event.type === "dragover");
  const [dropped] = event.dataTransfer.files;
  if (event.type === "drop" && dropped && !microphoneInUse()) transcribe(dropped, "file");
};
byId("sample").hidden = !config.sample;
byId("sample").onclick = () => start(playSample);
onMicrophoneButton(byId("record"), () => startSaving(record));
onMicrophoneButton(byId("live"), () => byId("form").reportValidity() && startSaving(captionLive));
