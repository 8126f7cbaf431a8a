// Small helpers for the page. Users' and models' text only ever goes in as text nodes.
import { withLabels } from "./labels.js";

export const byId = (id) => document.getElementById(id);

// What the server says about its model: see controls.py.
export const config = JSON.parse(document.body.dataset.config);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Shows an element with this text, or hides it if there is none.
export const say = (id, text) => Object.assign(byId(id), { textContent: text, hidden: !text });

export const sayError = (error) => say("error", withLabels(error.message)).scrollIntoView({ block: "nearest" });

export const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.01 ? 2 : 0)}%`;

// The start of a text, to know a work by.
export const excerpt = (text) => Array.from(text.trim().slice(0, 200)).slice(0, 60).join("");

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function copy(button, text) {
  if (!navigator.clipboard) throw new Error("Copying needs HTTPS or localhost. Select the text instead.");
  await navigator.clipboard.writeText(text);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// Handles clicks with work that may fail, and that leaves a run in progress alone.
export function onClick(button, work) {
  button.onclick = async () => {
    say("error", "");
    try {
      await work();
    } catch (error) {
      sayError(error);
    }
  };
}
