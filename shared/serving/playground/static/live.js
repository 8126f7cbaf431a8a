// What a live session takes from the form, and how the page shows that while it lasts.
import { base } from "./api.js";
import { openAiClient, python, shellQuoted, showCommands } from "./calls.js";
import { byId, config } from "./dom.js";

const FOR_FILES_ONLY = /speakers$|^(words|channels|audio_track|response_format|timestamp_granularities)$/;
const RECORDER = "arecord -q -t raw -f S16_LE -c 1 -r 24000";

export function liveOptions({ route, fields }) {
  const options = Object.fromEntries(Object.entries(fields).filter(([name]) => !FOR_FILES_ONLY.test(name)));
  if (route !== "translations") return options;
  if (!config.translatesLive) throw new Error("This model translates files, but not live captions.");
  return { ...options, task: "translate" };
}

// Left alone, `fast` has a default of its own in a live session, which its checkbox would not show.
const isUnused = (name, options) => FOR_FILES_ONLY.test(name) || (name === "fast" && !(name in options));

// A session keeps the `options` that it began with, so none can be changed. null unlocks them.
export function lockOptions(options) {
  const locked = options !== null;
  for (const field of byId("form").querySelectorAll(".options [name]")) {
    field.disabled = locked;
    field.closest("label").hidden = locked && isUnused(field.name, options);
  }
  byId("locked").hidden = !locked;
}

export function describeLive(options) {
  const key = config.needsKey ? 'ENDPOINT_TOKEN="$API_KEY" ' : "";
  const parameters = Object.entries(options).map((option) => `-p ${shellQuoted(option.join("="))}`);
  const listen = `| ${key}endpoint-handlers listen --url ${shellQuoted(base)}`;
  showCommands("In a shell", [RECORDER, listen, ...parameters], [
    `# ${RECORDER} | python captions.py`,
    "import base64, sys, threading",
    ...openAiClient,
    `options = ${python(options)}`,
    'with client.realtime.connect(model="any", extra_query=options) as live:',
    "    def talk():",
    "        while block := sys.stdin.buffer.read(4800):",
    "            audio = base64.b64encode(block).decode()",
    "            live.input_audio_buffer.append(audio=audio)",
    "",
    "    threading.Thread(target=talk, daemon=True).start()",
    "    for event in live:",
    '        if event.type.endswith("transcription.completed"):',
    "            print(event.transcript, flush=True)",
  ]);
}
