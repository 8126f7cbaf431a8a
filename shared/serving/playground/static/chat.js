// The page of a model that holds a conversation. The page keeps the turns, and the server nothing.
import { stream } from "./api.js";
import { curlJson, openAiCall, showCalls } from "./calls.js";
import { byId, element, excerpt, say } from "./dom.js";
import { setUpForm } from "./form.js";
import { addLabel } from "./labels.js";
import { stop } from "./runs.js";
import { replaceWork, save } from "./works.js";

const ROUTE = "v1/chat/completions";
const OPENAI_NAMES = [
  "messages", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty",
];
const SPEAKERS = { user: "You", assistant: "Assistant" };
const box = byId("message");
let turns = [];
let lastSent = null; // the calls repeat it until there is another message to send

function request(options) {
  if (options.stop) options.stop = options.stop.replaceAll("\\n", "\n");
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  return { messages: [...system, ...turns, { role: "user", content: box.value }], ...options };
}

function describe(next) {
  const sent = (!box.value && lastSent) || next;
  const printing = "print(reply.choices[0].message.content)";
  showCalls(ROUTE, curlJson(sent), [...openAiCall("chat.completions", sent, OPENAI_NAMES), printing]);
}

// Gives the element that holds its text.
function addTurn(turn) {
  const text = element("div", { className: "text" }, turn.content);
  const speaker = element("strong", { className: "hint" }, SPEAKERS[turn.role]);
  byId("result").append(element("div", { className: "turn" }, speaker, text));
  turns.push(turn);
  return text;
}

// If nothing came of the last message, it goes back into its box, before whatever was typed since.
function takeBackUnanswered() {
  if (turns.at(-1)?.content !== "") return;
  const [question] = turns.splice(-2);
  for (const shown of [...byId("result").children].slice(-2)) shown.remove();
  box.value = [question.content, box.value].filter(Boolean).join("\n");
}

async function run(sent, { signal, report, grew }) {
  const answer = { role: "assistant", content: "" };
  const [, text] = [sent.messages.at(-1), answer].map(addTurn);
  let finishReason = null;
  [lastSent, box.value] = [sent, ""];
  save();

  function onEvent({ choices: [choice] }) {
    answer.content += choice.delta.content;
    text.append(choice.delta.content);
    finishReason = choice.finish_reason;
    report("Generating…");
    grew();
  }
  try {
    await stream(ROUTE, { ...sent, stream: true }, onEvent, { signal });
  } finally {
    if (!finishReason) takeBackUnanswered();
    form.refresh();
  }
  return finishReason === "length" ? "It reached the limit of new tokens." : "";
}

function snapshot() {
  const title = turns.length ? excerpt(turns[0].content) || "Conversation" : "";
  return { title, irreplaceable: turns.length > 0, turns: structuredClone(turns), lastSent };
}

function restore(work) {
  [turns, lastSent] = [[], work.lastSent ?? null];
  byId("result").replaceChildren();
  work.turns?.forEach(addTurn);
  takeBackUnanswered();
  byId("result").scrollTop = byId("result").scrollHeight;
}

const form = setUpForm({ request, describe, run, snapshot, restore });
addLabel("messages", "Message");
addLabel("max_new_tokens", "New tokens");

box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("form").requestSubmit();
};

byId("clear").onclick = async () => {
  await stop();
  replaceWork(() => restore({}));
  say("error", "");
  say("status", "Nothing yet.");
  form.refresh();
  box.focus();
};
