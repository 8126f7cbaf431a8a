// The page of a speech model: audio from a file, the sample or the microphone, and its transcript.
import { get, stream } from "./api.js";
import { openAiCall, python, shellQuoted, showCalls } from "./calls.js";
import { caption } from "./captions.js";
import { byId, config } from "./dom.js";
import "./exports.js";
import { setUpForm } from "./form.js";
import { languageChoices } from "./languages.js";
import { microphoneInUse, onMicrophoneButton, startRecording, withMicrophone } from "./microphone.js";
import { load, play } from "./player.js";
import { start } from "./runs.js";
import { addLine, clearTranscript } from "./transcript.js";

const OPENAI_NAMES = {
  transcriptions: ["response_format", "prompt", "temperature", "language", "timestamp_granularities"],
  translations: ["response_format", "prompt", "temperature"],
};
const FOR_FILES_ONLY = /speakers$|^(channels|audio_track|response_format|timestamp_granularities)$/;
let file = null;

function request({ translate, words, ...options }) {
  const fields = { response_format: "verbose_json", ...(words && { timestamp_granularities: ["word"] }), ...options };
  return { route: translate ? "translations" : "transcriptions", fields };
}

const formFields = (fields) =>
  Object.entries(fields).map(([name, value]) => [Array.isArray(value) ? `${name}[]` : name, String(value)]);

function describe({ route, fields }) {
  const name = file?.name ?? "recording.mp3";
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
  if (!file) throw new Error("Choose or record some audio first.");
  const body = new FormData();
  for (const field of [["file", file], ["stream", "true"], ...formFields(sent.fields)]) body.append(...field);
  beginTranscript(file.name, sent);
  let reply;
  function onEvent(event) {
    if (event.type === "transcript.progress") report("Transcribing…", event.progress);
    if (event.type === "transcript.text.done") reply = event;
    if (event.type !== "transcript.text.delta") return;
    addLine(event.segment, event.words).finish(undefined, event.language);
    grew();
  }
  const onUpload = (share) => (share < 1 ? report("Uploading…", share) : report("Transcribing…"));
  await stream(`v1/audio/${sent.route}`, body, onEvent, { signal, onUpload });
  if (!reply.text) return "No speech was found.";
  return reply.truncated ? "Some text was cut short at the token limit." : "";
}

const controls = config.controls.map((one) => (one.name === "language" ? { ...one, choices: languageChoices() } : one));
const form = setUpForm({ controls, request, describe, run });

// `origin` is "file", "sample" or "microphone".
function setFile(chosen, origin) {
  file = chosen;
  load(file, { canSave: file !== null && origin !== "file" });
  byId("credit").hidden = !(origin === "sample" && config.sample.hasCredit);
  byId("file-name").textContent = file?.name ?? "The microphone is on";
  form.refresh();
}

function replaceFile(chosen, origin) {
  clearTranscript();
  form.forgetResult();
  setFile(chosen, origin);
}

function transcribe(chosen, origin) {
  replaceFile(chosen, origin);
  form.submit();
}

async function playSample({ signal }) {
  const audio = await (await get("sample", signal)).blob();
  transcribe(new File([audio], config.sample.name), "sample");
  play();
}

async function record(context) {
  await withMicrophone(byId("record"), "Finish recording", context, async (microphone, finished) => {
    const endRecording = startRecording(microphone);
    replaceFile(null, "microphone");
    context.report("Recording…");
    await finished;
    setFile(await endRecording(), "microphone");
  });
  form.submit();
}

// The audio is recorded as well, to be heard again, or transcribed whole with speakers.
async function captionLive(context) {
  const sent = form.now();
  const options = Object.fromEntries(Object.entries(sent.fields).filter(([name]) => !FOR_FILES_ONLY.test(name)));
  if (sent.route === "translations") {
    if (!config.translatesLive) throw new Error("This model translates files, but not live captions.");
    options.task = "translate";
  }
  await get("v1/models", context.signal); // shows a wrong key, which a refused socket would not
  await withMicrophone(byId("live"), "Finish captions", context, async (microphone, finished) => {
    let endRecording;
    function onListening() {
      endRecording = startRecording(microphone);
      replaceFile(null, "microphone");
      beginTranscript("captions", sent);
    }
    try {
      await caption(microphone, options, { ...context, finished, onListening });
    } finally {
      if (endRecording) setFile(await endRecording(), "microphone");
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
onMicrophoneButton(byId("record"), () => start(record));
onMicrophoneButton(byId("live"), () => byId("form").reportValidity() && start(captionLive));
clearTranscript();
