// The page of a model that scores each sentence of an advert.
import { base, post } from "./api.js";
import { curlJson, python, pythonHeaders, showCalls } from "./calls.js";
import { addControls } from "./controls.js";
import { toCsv } from "./csv.js";
import { byId, download, element, excerpt, onClick } from "./dom.js";
import { setUpForm } from "./form.js";
import { addLabel } from "./labels.js";
import { replaceWork } from "./works.js";

const THRESHOLD = {
  name: "threshold", label: "Threshold", schema: { type: "number", default: 0.5 }, start: 0.5, slider: [0, 1, 0.01],
};
const LIKE_HTML = /<\/[a-z][a-z0-9]*>|<(?:br|p|li|div)\b[^<>]*>|&(?:nbsp|amp|#\d+);/i;
const view = addControls([THRESHOLD], byId("view"));
const threshold = () => view().threshold ?? THRESHOLD.schema.default;
const score = (sentence) => sentence.scores[byId("label").selectedIndex].score;
const reaches = (sentence) => score(sentence) >= threshold();
let advert = ""; // that was scored, as plain text
let sentences = [];

const request = (options) => ({ inputs: byId("advert").value, parameters: { split_sentences: true, ...options } });

function describe(sent) {
  byId("like-html").hidden = Boolean(sent.parameters.html) || !LIKE_HTML.test(sent.inputs);
  showCalls("", curlJson(sent), [
    "import requests",
    "",
    `advert = ${python(sent.inputs)}`,
    `body = {"inputs": advert, "parameters": ${python(sent.parameters)}}`,
    `reply = requests.post(${python(base)}, json=body${pythonHeaders ? `, headers=${pythonHeaders}` : ""})`,
    "print(reply.json())",
  ]);
}

// With two decimals, or as many as keep it on its own side of the threshold.
function roundedScore(sentence) {
  let decimals = 2;
  while (decimals < 20 && Number(score(sentence).toFixed(decimals)) >= threshold() !== reaches(sentence)) decimals++;
  return score(sentence).toFixed(decimals);
}

function show() {
  const letters = Array.from(advert); // offsets count code points, which string indexes do not
  const parts = document.createDocumentFragment();
  let position = 0;
  for (const sentence of sentences) {
    const shown = element(reaches(sentence) ? "mark" : "span", { className: "sentence" }, sentence.text);
    shown.dataset.score = roundedScore(sentence);
    parts.append(letters.slice(position, sentence.start).join(""), shown);
    position = sentence.end;
  }
  byId("result").replaceChildren(parts);
  const marked = `${sentences.filter(reaches).length} of ${sentences.length}`;
  byId("count").textContent = `Sentences that score at least ${threshold()} for ${byId("label").value}: ${marked}.`;
}

const labels = () => sentences[0].scores.map(({ label }) => label);

// `label` is the place of the chosen one. The last is usually the positive one.
function restore(work) {
  ({ advert = "", sentences = [] } = work);
  byId("scores").hidden = !sentences.length;
  if (!sentences.length) return byId("result").replaceChildren();
  byId("label").replaceChildren(...labels().map((label) => new Option(label, label)));
  byId("label").selectedIndex = work.label in labels() ? work.label : labels().length - 1;
  show();
  byId("result").scrollTop = 0;
}

const snapshot = () => ({ title: excerpt(advert), advert, sentences, label: byId("label").selectedIndex });

async function run(sent, { signal, report }) {
  report("Scoring…");
  const [reply] = JSON.parse(await post("", sent, { signal }));
  replaceWork(() => {
    // An HTML advert's sentences come with its plain text.
    restore({ ...snapshot(), advert: reply.text ?? sent.inputs, sentences: reply.sentences ?? reply });
    form.setShown(sent);
  });
  return sentences.length ? "" : "The advert has no sentences.";
}

byId("view").oninput = () => sentences.length && show();
onClick(byId("csv"), () => {
  const row = (one) => [one.text, one.start, one.end, ...one.scores.map(({ score }) => score), Number(reaches(one))];
  const header = ["text", "start", "end", ...labels(), `${byId("label").value} >= ${threshold()}`];
  download("scores.csv", toCsv([header, ...sentences.map(row)]));
});
const form = setUpForm({ request, describe, run, snapshot, restore });
addLabel("inputs", "Job advert");
