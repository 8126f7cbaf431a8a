const route = "v1/audio/transcriptions";
const player = byId("player");
let file, recorder;
let pauseAt = Infinity;

const language = () => byId("language").value.trim();

function transcribe(fields) {
  if (!file) throw new Error("Choose or record some audio first.");
  const form = new FormData();
  for (const [name, value] of Object.entries({ file, language: language(), ...fields })) {
    form.append(name, value);
  }
  return post(route, form);
}

function segmentButton({ delta, start, end }) {
  const clock = `${Math.floor(start / 60)}:${String(Math.floor(start % 60)).padStart(2, "0")}`;
  const button = element("button", "segment", element("time", "", clock), element("span", "", delta.trim()));
  button.onclick = () => {
    player.currentTime = start;
    pauseAt = end;
    player.play().catch(() => (byId("status").textContent = "This browser cannot play the file."));
  };
  return button;
}

async function run() {
  byId("downloads").hidden = true;
  for await (const event of events(await transcribe({ stream: true }))) {
    if (event.type === "transcript.text.delta") byId("result").append(segmentButton(event));
    else if (!event.text) return "No speech was found.";
    else {
      byId("downloads").hidden = false;
      return event.truncated ? "Some text was cut short." : "Click a line to hear it.";
    }
  }
}

function describe() {
  const name = file?.name ?? "recording.mp3";
  const curlName = `"${name.replace(/["\\]/g, "\\$&")}"`; // or curl would read a ; or a , in it
  const curlLanguage = language() ? [`--form-string ${shellQuoted(`language=${language()}`)}`] : [];
  const pythonLanguage = language() ? `, language=${JSON.stringify(language())}` : "";
  showCalls(route, [`-F ${shellQuoted(`file=@${curlName}`)}`, ...curlLanguage], [
    "from openai import OpenAI",
    "",
    openAiClient,
    `with open(${JSON.stringify(name)}, "rb") as file:`,
    `    reply = client.audio.transcriptions.create(file=file, model="any"${pythonLanguage})`,
    "print(reply.text)",
  ]);
}

function choose(chosen) {
  if (!chosen) return;
  file = chosen;
  URL.revokeObjectURL(player.src);
  Object.assign(player, { src: URL.createObjectURL(file), hidden: false });
  byId("file-name").textContent = file.name;
  describe();
  byId("go").disabled = false;
  byId("form").requestSubmit();
}

async function record() {
  const stream = await navigator.mediaDevices?.getUserMedia({ audio: true }).catch(() => null);
  if (!stream) throw new Error("The microphone is not available. It needs your permission, and HTTPS or localhost.");
  recorder = new MediaRecorder(stream);
  recorder.ondataavailable = ({ data }) => {
    stream.getTracks().forEach((track) => track.stop());
    byId("record").textContent = "Record";
    choose(new File([data], `recording.${data.type.match(/\/(\w+)/)?.[1] ?? "webm"}`));
  };
  recorder.start();
  byId("record").textContent = "Finish recording";
}

byId("record").onclick = () => {
  if (recorder?.state === "recording") return recorder.stop();
  record().catch((error) => attempt(() => Promise.reject(error)));
};
byId("file").onchange = (event) => choose(event.target.files[0]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").classList.toggle("over", event.type === "dragover");
  if (event.type === "drop") choose(event.dataTransfer.files[0]);
};
player.ontimeupdate = () => player.currentTime >= pauseAt && player.pause();
player.onpause = () => (pauseAt = Infinity);
for (const button of byId("downloads").children) {
  button.onclick = () => attempt(async () => {
    const subtitles = await (await transcribe({ response_format: button.value })).blob();
    const download = `${file.name.replace(/\.[^.]*$/, "")}.${button.value}`;
    Object.assign(element("a", ""), { href: URL.createObjectURL(subtitles), download }).click();
  });
}
setUp("Transcribe", run, describe);
