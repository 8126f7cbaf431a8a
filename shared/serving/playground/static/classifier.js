// The page of a model that scores each sentence of an advert.
import { base, post } from "./api.js";
import { curlJson, python, pythonHeaders, showCalls } from "./calls.js";
import { addControls } from "./controls.js";
import { toCsv } from "./csv.js";
import { byId, download, element, onClick } from "./dom.js";
import { setUpForm } from "./form.js";

const THRESHOLD = {
  name: "threshold", label: "Threshold", schema: { type: "number", default: 0.5 }, start: 0.5, slider: [0, 1, 0.01],
};
const view = addControls([THRESHOLD], byId("view"));
const threshold = () => view().threshold ?? THRESHOLD.schema.default;
const score = (sentence) => sentence.scores[byId("label").selectedIndex].score;
const reaches = (sentence) => score(sentence) >= threshold();
let letters = []; // of the advert. Offsets count code points, which string indexes do not
let sentences = [];

const request = (options) => ({ inputs: byId("advert").value, parameters: { split_sentences: true, ...options } });

function describe(sent) {
  showCalls("", curlJson(sent), [
    "import requests",
    "",
    `advert = ${python(sent.inputs)}`,
    `body = {"inputs": advert, "parameters": ${python(sent.parameters)}}`,
    `reply = requests.post(${python(base)}, json=body${pythonHeaders ? `, headers=${pythonHeaders}` : ""})`,
    "print(reply.json())",
  ]);
}

function show() {
  const parts = document.createDocumentFragment();
  let position = 0;
  for (const sentence of sentences) {
    const shown = element(reaches(sentence) ? "mark" : "span", { className: "sentence" }, sentence.text);
    shown.dataset.score = score(sentence).toFixed(2);
    parts.append(letters.slice(position, sentence.start).join(""), shown);
    position = sentence.end;
  }
  byId("result").replaceChildren(parts);
  const marked = `${sentences.filter(reaches).length} of ${sentences.length}`;
  byId("count").textContent = `Sentences that score at least ${threshold()} for ${byId("label").value}: ${marked}.`;
}

function offerLabels(labels) {
  const select = byId("label");
  const chosen = select.length ? select.selectedIndex : labels.length - 1; // the last is usually the positive one
  select.replaceChildren(...labels.map((label) => new Option(label, label)));
  select.selectedIndex = chosen;
}

async function run(sent, { signal, report }) {
  byId("scores").hidden = true;
  byId("result").replaceChildren();
  report("Scoring…");
  const [reply] = JSON.parse(await post("", sent, { signal }));
  sentences = reply.sentences ?? reply; // an HTML advert's come with its plain text
  letters = Array.from(reply.text ?? sent.inputs);
  if (!sentences.length) return "The advert has no sentences.";
  offerLabels(sentences[0].scores.map(({ label }) => label));
  byId("scores").hidden = false;
  show();
}

byId("view").oninput = () => sentences.length && show();
onClick(byId("csv"), () => {
  const labels = sentences[0].scores.map(({ label }) => label);
  const row = (one) => [one.text, one.start, one.end, ...one.scores.map(({ score }) => score), Number(reaches(one))];
  const header = ["text", "start", "end", ...labels, `${byId("label").value} >= ${threshold()}`];
  download("scores.csv", toCsv([header, ...sentences.map(row)]));
});
setUpForm({ request, describe, run });
