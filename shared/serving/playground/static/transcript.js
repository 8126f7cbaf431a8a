// The transcript on screen, which a user may correct. Downloads are made from the same lines.
import { byId, element, percent, say } from "./dom.js";
import { languageName } from "./languages.js";
import { play } from "./player.js";

const UNSURE_BELOW = 0.5; // the legend in speech.html says so

let lines, nameFields, languages, source;

function clock(seconds) {
  const time = new Date(1000 * seconds).toISOString().slice(11, 19);
  return time.replace(/^0(0:0?)?/, ""); // 0:07, 12:07 or 1:12:07
}

const speakerName = (speaker) => nameFields.get(speaker)?.value.trim() || speaker;

function addSpeaker(speaker) {
  const input = element("input", { placeholder: speaker, maxLength: 100, autocomplete: "off" });
  input.oninput = () => {
    for (const line of lines) if (line.segment.speaker === speaker) line.nameTag.textContent = speakerName(speaker);
  };
  nameFields.set(speaker, input);
  byId("speakers").append(element("label", { className: "field" }, `Name of speaker ${speaker}`, input));
  byId("speakers").hidden = false;
}

// The text as nodes, with each unsure word in a mark.
function* marked(text, words) {
  let [shown, searched] = [0, 0];
  for (const { word, probability } of words) {
    const at = text.indexOf(word, searched);
    if (at < 0) continue;
    searched = at + word.length;
    if (!(probability < UNSURE_BELOW)) continue;
    yield text.slice(shown, at);
    yield element("mark", { className: "unsure", title: `Probability: ${percent(probability)}` }, word);
    shown = searched;
  }
  yield text.slice(shown);
}

class Line {
  constructor(segment, words) {
    Object.assign(this, { segment, words });
    const time = clock(segment.start);
    const button = element("button", { type: "button", className: "time", ariaLabel: `Play from ${time}` }, time);
    button.onclick = () => play(segment.start, segment.end);
    this.nameTag = element("strong", { className: "speaker", hidden: !segment.speaker }, speakerName(segment.speaker) ?? "");
    this.text = element("div", { className: "said", dir: "auto" }, ...marked(segment.text.trim(), words));
    this.node = element("div", { className: "line" }, button, element("div", {}, this.nameTag, this.text));
  }

  // A live caption's text so far, which may yet change.
  grow(delta) {
    this.node.classList.add("partial");
    this.text.textContent = this.segment.text += delta;
  }

  // From now on its text is the user's to correct.
  finish(text, language) {
    const { segment } = this;
    if (text !== undefined) this.text.textContent = segment.text = text;
    this.node.classList.remove("partial");
    this.node.hidden = !segment.text.trim();
    if (this.node.hidden) return;
    Object.assign(this.text, { contentEditable: "plaintext-only", spellcheck: false, role: "textbox" });
    this.text.ariaLabel = `Text at ${clock(segment.start)}`;
    this.text.oninput = () => (segment.text = this.text.innerText.replace(/\s+/g, " ").trim());
    byId("exports").hidden = byId("legend").hidden = false;
    if (this.words.length) byId("unsure-legend").hidden = false;
    if (language) this.#setLanguage(language);
  }

  #setLanguage(code) {
    this.segment.language = code;
    this.text.lang = source.translated ? "en" : code;
    const names = [...languages.add(code)].map(languageName).join(", ");
    const translated = source.translated ? ", translated into English" : "";
    say("detected", `${source.detects ? "Detected" : "Language"}: ${names}${translated}.`);
  }
}

// `next` says where the coming lines are from: the file's `name`, `translated` and `detects`.
export function clearTranscript(next = {}) {
  [lines, nameFields, languages, source] = [[], new Map(), new Set(), next];
  byId("result").replaceChildren();
  byId("speakers").replaceChildren();
  for (const id of ["speakers", "exports", "legend", "unsure-legend", "detected"]) byId(id).hidden = true;
}

export function addLine({ start, end, text, speaker }, words = []) {
  if (speaker && !nameFields.has(speaker)) addSpeaker(speaker);
  const line = new Line({ start, end, text, speaker }, words);
  line.node.classList.toggle("same-speaker", speaker === lines.at(-1)?.segment.speaker);
  lines.push(line);
  byId("result").append(line.node);
  return line;
}

export const transcriptName = () => source.name.replace(/(?<=.)\.[^.]*$/, "");

// What is on screen, as the verbose_json that /render takes.
export function editedTranscript() {
  const kept = lines.filter(({ segment }) => segment.text.trim());
  const renamed = (entry) => ({ ...entry, speaker: speakerName(entry.speaker) });
  return {
    task: source.translated ? "translate" : "transcribe",
    segments: kept.map(({ segment }) => renamed(segment)),
    words: kept.flatMap(({ words }) => words.map(renamed)),
  };
}
