// The page of a model that holds a conversation. The page keeps the turns, and the server nothing.
import { stream } from "./api.js";
import { curlJson, openAiCall, showCalls } from "./calls.js";
import { byId, element, say } from "./dom.js";
import { setUpForm } from "./form.js";
import { stop } from "./runs.js";

const ROUTE = "v1/chat/completions";
const OPENAI_NAMES = [
  "messages", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty",
];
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

function addTurn(speaker, content) {
  const text = element("div", { className: "text" }, content);
  byId("result").append(element("div", { className: "turn" }, element("strong", { className: "hint" }, speaker), text));
  return text;
}

async function run(sent, { signal, report, grew }) {
  const [conversation, question] = [turns, sent.messages.at(-1)];
  const [asked, answer] = [addTurn("You", question.content), addTurn("Assistant", "")];
  let finishReason = null;
  [lastSent, box.value] = [sent, ""];
  form.forgetResult();

  function onEvent({ choices: [choice] }) {
    answer.append(choice.delta.content);
    finishReason = choice.finish_reason;
    report("Generating…");
    grew();
  }
  try {
    await stream(ROUTE, { ...sent, stream: true }, onEvent, { signal });
  } finally {
    if (answer.textContent || finishReason) {
      conversation.push(question, { role: "assistant", content: answer.textContent });
    } else {
      // Nothing came of the message, so it goes back into its box.
      for (const text of [asked, answer]) text.parentElement.remove();
      box.value ||= question.content;
    }
    form.refresh();
  }
  return finishReason === "length" ? "It reached the limit of new tokens." : "";
}

const form = setUpForm({ request, describe, run });

box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("form").requestSubmit();
};

byId("clear").onclick = () => {
  stop();
  [turns, lastSent] = [[], null];
  byId("result").replaceChildren();
  say("error", "");
  say("status", "Nothing yet.");
  form.refresh();
  box.focus();
};
