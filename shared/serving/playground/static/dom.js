// Small helpers for the page. Users' and models' text only ever goes in as text nodes.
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

export const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.01 ? 2 : 0)}%`;

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// `text` may be a promise, since Safari lets a page copy only while it handles the click.
export async function copy(button, text) {
  if (!navigator.clipboard) throw new Error("Copying needs HTTPS or localhost. Select the text instead.");
  const blob = Promise.resolve(text).then((whole) => new Blob([whole], { type: "text/plain" }));
  await Promise.all([blob, navigator.clipboard.write([new ClipboardItem({ "text/plain": blob })])]);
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
      say("error", error.message).scrollIntoView({ block: "nearest" });
    }
  };
}
