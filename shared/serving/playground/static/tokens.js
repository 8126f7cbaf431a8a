// A generated sequence, with each token shaded by its probability.
import { byId, element, percent } from "./dom.js";

const FULL_SHADE = 0.002; // the probability at which shading is strongest, on a log scale
const ARROWS = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" };
const PART_OF_A_CHARACTER = /^bytes:.*\\x[0-9a-f]{2}/s; // as in `bytes: \xf0\x9f`
const spans = new WeakMap(); // by their elements
let picked = null;

export function resetTokenDetail() {
  byId("token").textContent = "Point at a token, or use the arrow keys, to see its probability.";
}

function pick(token) {
  if (!spans.has(token)) return;
  picked?.classList.remove("picked");
  (picked = token).classList.add("picked");
  byId("token").textContent = spans.get(token).describe();
}

function bytesOf(name) {
  if (!PART_OF_A_CHARACTER.test(name)) return [...new TextEncoder().encode(name)];
  const bytes = name.slice("bytes:".length).matchAll(/\\x([0-9a-f]{2})|./gs);
  return Array.from(bytes, ([plain, hex]) => (hex ? parseInt(hex, 16) : plain.charCodeAt(0)));
}

const decode = (names) => new TextDecoder().decode(Uint8Array.from(names.flatMap(bytesOf)));

function chance(names, logprob) {
  const text = decode(names);
  return `${text.includes("\ufffd") ? "part of a character" : JSON.stringify(text)} ${percent(Math.exp(logprob))}`;
}

// One token, or the several that spell a character between them.
class Span {
  node = element("span", { className: "token" });
  #names = [];
  #logprob = 0;

  // `offset` is that of its text, and `top` has the likeliest tokens in its place.
  constructor(offset, top) {
    Object.assign(this, { offset, top });
    spans.set(this.node, this);
  }

  continuesWith(name) {
    return PART_OF_A_CHARACTER.test(name) && decode(this.#names).endsWith("\ufffd");
  }

  add(name, logprob) {
    this.#names.push(name);
    this.#logprob += logprob;
    this.node.style.setProperty("--strength", Math.min(1, this.#logprob / Math.log(FULL_SHADE)));
  }

  describe() {
    const count = this.#names.length > 1 ? `, in ${this.#names.length} tokens` : "";
    const others = Object.entries(this.top ?? {}).filter(([name]) => name !== this.#names[0]).sort((a, b) => b[1] - a[1]);
    const listed = others.map(([name, logprob]) => chance([name], logprob)).join(", ");
    return `${chance(this.#names, this.#logprob)}${count}${listed && `. Others: ${listed}`}`;
  }
}

export class Sequence {
  finishReason = null;
  length = 0; // in tokens
  #spans = [];
  #filling = 0; // the span that the next character belongs to
  #characters = 0;

  constructor(prompt, index) {
    const properties = { className: "sequence scrolls grows text", role: "group", ariaLabel: `Sequence ${index + 1}`, tabIndex: 0 };
    this.box = element("div", properties, element("span", { className: "prompt" }, prompt));
    this.box.onpointermove = this.box.onclick = ({ target }) => pick(target);
    this.box.onkeydown = ({ key }) => {
      if (!(key in ARROWS)) return;
      pick(this.box.contains(picked) ? picked[ARROWS[key]] : this.#spans[0]?.node);
      picked?.scrollIntoView({ block: "nearest" });
    };
  }

  #addToken(name, logprob, offset, top) {
    if (!this.#spans.at(-1)?.continuesWith(name)) {
      this.#spans.push(new Span(offset, top));
      this.box.append(this.#spans.at(-1).node);
    }
    this.#spans.at(-1).add(name, logprob);
    this.length++;
  }

  // Text that may begin a stop string comes later than its token, or never, so offsets place it.
  add({ text, logprobs, finish_reason }) {
    this.finishReason = finish_reason;
    logprobs?.tokens.forEach((name, n) => {
      this.#addToken(name, logprobs.token_logprobs[n], logprobs.text_offset[n], logprobs.top_logprobs[n]);
    });
    if (!this.length) return this.box.append(text);
    for (const character of text) {
      const offset = this.#spans[0].offset + this.#characters++;
      while (this.#spans[this.#filling + 1]?.offset <= offset) this.#filling++;
      this.#spans[this.#filling].node.textContent += character;
    }
  }
}
