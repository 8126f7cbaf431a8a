// The transcript on screen, which a user may correct. Downloads are made from the same lines.
import { byId, element, percent, say } from "./dom.js";
import { languageName } from "./languages.js";
import { play } from "./player.js";
import { resetSpeakers, speakerName, speakerPicker, typedNames } from "./speakers.js";

const UNSURE_BELOW = 0.5; // the legend in speech.html says so

let [lines, languages, source] = [[], new Set(), {}];

function clock(seconds) {
  const time = new Date(1000 * seconds).toISOString().slice(11, 19);
  return time.replace(/^0(0:0?)?/, ""); // 0:07, 12:07 or 1:12:07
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

function dimRepeatedSpeaker(index) {
  lines[index]?.node.classList.toggle("same-speaker", lines[index].segment.speaker === lines[index - 1]?.segment.speaker);
}

class Line {
  // `typed` says that its text is the user's, and `moved` that its speaker is.
  constructor({ segment: { start, end, text, speaker }, words = [], typed = false, moved = false }) {
    const segment = { start, end, text, speaker };
    Object.assign(this, { segment, words, typed, moved });
    const time = clock(start);
    const button = element("button", { type: "button", className: "time", ariaLabel: `Play from ${time}` }, time);
    button.onclick = () => play(segment.start, segment.end);
    const picker = speaker ? [speakerPicker(speaker, `Speaker at ${time}`, (picked) => this.#move(picked))] : [];
    this.text = element("div", { className: "said", dir: "auto" }, ...marked(text.trim(), words));
    this.node = element("div", { className: "line" }, button, element("div", {}, ...picker, this.text));
  }

  #move(speaker) {
    [this.segment.speaker, this.moved] = [speaker, true];
    lines.forEach((_, index) => dimRepeatedSpeaker(index));
  }

  // A live caption's text so far, which may yet change.
  grow(delta) {
    this.node.classList.add("partial");
    this.text.textContent = this.segment.text += delta;
  }

  // A live turn that the model failed on. It keeps what was heard, and the rest can be typed.
  fail(reason) {
    this.failure = reason;
    this.text.before(element("p", { className: "failure" }, `This turn failed: ${reason}`));
    this.finish();
  }

  // From now on its text is the user's to correct.
  finish(text, language) {
    const { segment } = this;
    if (text !== undefined) this.text.textContent = segment.text = text;
    this.node.classList.remove("partial");
    this.node.hidden = !(segment.text.trim() || this.typed || this.failure);
    if (this.node.hidden) return;
    Object.assign(this.text, { contentEditable: "plaintext-only", spellcheck: false, role: "textbox" });
    this.text.ariaLabel = `Text at ${clock(segment.start)}`;
    this.text.oninput = () => {
      segment.text = this.text.innerText.replace(/\s+/g, " ").trim();
      this.typed = true;
    };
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
export function clearTranscript(next = {}, names = []) {
  [lines, languages, source] = [[], new Set(), next];
  byId("result").replaceChildren();
  resetSpeakers(names);
  for (const id of ["exports", "legend", "unsure-legend", "detected"]) byId(id).hidden = true;
}

export function addLine(fields) {
  const line = new Line(fields);
  dimRepeatedSpeaker(lines.push(line) - 1);
  byId("result").append(line.node);
  return line;
}

export const hasLines = () => lines.length > 0;
export const isCorrected = () => lines.some((line) => line.typed || line.moved) || typedNames().some(([, name]) => name);
export const transcriptName = () => source.name.replace(/(?<=.)\.[^.]*$/, "");

export function transcriptSnapshot() {
  const plain = ({ segment, words, typed, moved, failure }) => ({ segment: { ...segment }, words, typed, moved, failure });
  return { source, names: typedNames(), lines: lines.map(plain) };
}

export function restoreTranscript({ source, names, lines = [] } = {}) {
  clearTranscript(source, names);
  for (const stored of lines) {
    const line = addLine(stored);
    if (stored.failure) line.fail(stored.failure);
    line.finish(undefined, stored.segment.language);
  }
}

// What is on screen, as the verbose_json that /render takes. A corrected line's old words time its cues.
export function editedTranscript({ withOldWords = true } = {}) {
  const kept = lines.filter(({ segment }) => segment.text.trim());
  const named = (entry, { segment }) => ({ ...entry, speaker: speakerName(segment.speaker) });
  const timed = kept.filter((line) => withOldWords || !line.typed);
  return {
    task: source.translated ? "translate" : "transcribe",
    segments: kept.map((line) => named(line.segment, line)),
    words: timed.flatMap((line) => line.words.map((word) => named(word, line))),
  };
}
