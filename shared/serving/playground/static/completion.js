// The page of a model that generates text.
import { stream } from "./api.js";
import { curlJson, openAiCall, showCalls } from "./calls.js";
import { byId, config, excerpt } from "./dom.js";
import { setUpForm } from "./form.js";
import { addLabel } from "./labels.js";
import { Sequence, resetTokenDetail } from "./tokens.js";
import { replaceWork } from "./works.js";

const ROUTE = "v1/completions";
const ALTERNATIVES = 3; // shown for each token
const OPENAI_NAMES = [
  "prompt", "max_tokens", "temperature", "top_p", "n", "seed", "stop", "logprobs", "presence_penalty", "frequency_penalty",
];
let generated = null; // on screen: the `prompt`, the `count` of sequences, and the stream's `choices`
let sequences = [];

function request(options) {
  if (options.stop) options.stop = options.stop.replaceAll("\\n", "\n");
  return { prompt: byId("prompt").value, ...options, ...(config.scoresTokens && { logprobs: ALTERNATIVES }) };
}

function describe(sent) {
  const printing = ["for choice in reply.choices:", "    print(choice.text)"];
  showCalls(ROUTE, curlJson(sent), [...openAiCall("completions", sent, OPENAI_NAMES), ...printing]);
}

function restore(work) {
  generated = work.generated ?? null;
  const { prompt, count = 0, choices = [] } = generated ?? {};
  sequences = Array.from({ length: count }, (_, index) => new Sequence(prompt, index));
  for (const choice of choices) sequences[choice.index].add(choice);
  byId("result").replaceChildren(...sequences.map(({ box }) => box));
  byId("result").style.setProperty("--boxes", count);
  byId("shading").hidden = byId("token").hidden = !(generated && config.scoresTokens);
  resetTokenDetail();
}

const snapshot = () => ({ title: generated && (excerpt(generated.prompt) || "Text"), generated });

async function run(sent, { signal, report, grew }) {
  const count = sent.n ?? 1;
  const most = sent.max_tokens ?? config.controls.find(({ name }) => name === "max_tokens")?.schema.default;
  const own = { prompt: sent.prompt, count, choices: [] };

  // The earlier text stays until there is something to replace it with.
  function begin() {
    restore({ generated: own });
    form.setShown(sent);
  }
  function onEvent({ choices: [choice] }) {
    if (generated !== own) replaceWork(begin);
    own.choices.push(choice);
    sequences[choice.index].add(choice);
    const done = sequences.reduce((sum, one) => sum + (one.finishReason ? 1 : one.length / most), 0);
    report("Generating…", config.scoresTokens ? done / count : undefined);
    grew();
  }
  await stream(ROUTE, { ...sent, stream: true }, onEvent, { signal });
  return sequences.some((one) => one.finishReason === "length") ? "It reached the limit of new tokens." : "";
}

const form = setUpForm({ request, describe, run, snapshot, restore });
addLabel("prompt", "Prompt");
addLabel("max_new_tokens", "New tokens");
