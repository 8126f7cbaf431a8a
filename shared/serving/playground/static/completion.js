// The page of a model that generates text.
import { stream } from "./api.js";
import { curlJson, openAiCall, showCalls } from "./calls.js";
import { byId, config } from "./dom.js";
import { setUpForm } from "./form.js";
import { Sequence, resetTokenDetail } from "./tokens.js";

const ROUTE = "v1/completions";
const ALTERNATIVES = 3; // shown for each token
const OPENAI_NAMES = [
  "prompt", "max_tokens", "temperature", "top_p", "n", "seed", "stop", "logprobs", "presence_penalty", "frequency_penalty",
];

function request(options) {
  if (options.stop) options.stop = options.stop.replaceAll("\\n", "\n");
  return { prompt: byId("prompt").value, ...options, ...(config.scoresTokens && { logprobs: ALTERNATIVES }) };
}

function describe(sent) {
  const printing = ["for choice in reply.choices:", "    print(choice.text)"];
  showCalls(ROUTE, curlJson(sent), [...openAiCall("completions", sent, OPENAI_NAMES), ...printing]);
}

async function run(sent, { signal, report, grew }) {
  const count = sent.n ?? 1;
  const most = sent.max_tokens ?? config.controls.find(({ name }) => name === "max_tokens")?.schema.default;
  const sequences = Array.from({ length: count }, (_, index) => new Sequence(sent.prompt, index));
  byId("result").replaceChildren(...sequences.map(({ box }) => box));
  byId("result").style.setProperty("--boxes", count);
  byId("probabilities").hidden = !config.scoresTokens;
  resetTokenDetail();

  function onEvent({ choices: [choice] }) {
    sequences[choice.index].add(choice);
    const done = sequences.reduce((sum, one) => sum + (one.finishReason ? 1 : one.length / most), 0);
    report("Generating…", config.scoresTokens ? done / count : undefined);
    grew();
  }
  await stream(ROUTE, { ...sent, stream: true }, onEvent, { signal });
  return sequences.some((one) => one.finishReason === "length") ? "It reached the limit of new tokens." : "";
}

setUpForm({ request, describe, run });
