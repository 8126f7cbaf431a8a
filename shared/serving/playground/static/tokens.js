// A generated sequence, with each token shaded by its probability.
import { byId, element, percent } from "./dom.js";

const FULL_SHADE = 0.002; // the probability at which shading is strongest, on a log scale
const ARROWS = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" };
const details = new WeakMap(); // what to say about each token's element
let picked = null;

export function resetTokenDetail() {
  byId("token").textContent = "Point at a token, or use the arrow keys, to see its probability.";
}

function pick(token) {
  if (!details.has(token)) return;
  picked?.classList.remove("picked");
  (picked = token).classList.add("picked");
  byId("token").textContent = details.get(token);
}

function tokenElement(name, logprob, top) {
  const chance = ([text, score]) => `${JSON.stringify(text)} ${percent(Math.exp(score))}`;
  const others = Object.entries(top ?? {}).filter(([other]) => other !== name).sort((a, b) => b[1] - a[1]);
  const token = element("span", { className: "token" });
  token.style.setProperty("--strength", Math.min(1, logprob / Math.log(FULL_SHADE)));
  details.set(token, `${chance([name, logprob])}${others.length ? `. Others: ${others.map(chance).join(", ")}` : ""}`);
  return token;
}

export class Sequence {
  finishReason = null;
  #tokens = []; // each one's element, and the offset of its text
  #filling = 0; // the token that the next character belongs to
  #characters = 0;

  constructor(prompt, index) {
    const properties = { className: "sequence scrolls text", role: "group", ariaLabel: `Sequence ${index + 1}`, tabIndex: 0 };
    this.box = element("div", properties, element("span", { className: "prompt" }, prompt));
    this.box.onpointermove = this.box.onclick = ({ target }) => pick(target);
    this.box.onkeydown = ({ key }) => {
      if (!(key in ARROWS)) return;
      pick(this.box.contains(picked) ? picked[ARROWS[key]] : this.#tokens[0]?.node);
      picked?.scrollIntoView({ block: "nearest" });
    };
  }

  get length() {
    return this.#tokens.length;
  }

  // Text that may begin a stop string comes later than its token, or never, so offsets place it.
  add({ text, logprobs, finish_reason }) {
    this.finishReason = finish_reason;
    logprobs?.tokens.forEach((name, n) => {
      const node = tokenElement(name, logprobs.token_logprobs[n], logprobs.top_logprobs[n]);
      this.#tokens.push({ node, offset: logprobs.text_offset[n] });
      this.box.append(node);
    });
    if (!this.length) return this.box.append(text);
    for (const character of text) {
      const offset = this.#tokens[0].offset + this.#characters++;
      while (this.#tokens[this.#filling + 1]?.offset <= offset) this.#filling++;
      this.#tokens[this.#filling].node.textContent += character;
    }
  }
}
