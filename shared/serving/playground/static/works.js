// A work is what the page holds: its form and its result. Each is stored as it changes, and stays
// under "Saved work" once another has replaced it. Opening one sends nothing to the server.
import { byId, element, say } from "./dom.js";
import { stop } from "./runs.js";
import { deleteEverything, deleteWorks, hasFailed, isWriting, readWorks, storeWork, uniqueId } from "./storage.js";

const MOST_REPEATABLE = 10; // of the works that a run could make again. page.html says so
const SAVE_DELAY = 500; // milliseconds, while a result grows

// After a reload, each tab goes back to its own work.
const tab = history.state?.tab ?? uniqueId();
history.replaceState({ tab }, "");

let page; // see `setUpWorks`
let works = [];
let current = {};
let replaced = null; // the work that Undo opens
let [timer, listed] = [null, ""];

const titleOf = (work) => work.title || "Draft";
const newestFirst = () => works.toSorted((a, b) => b.saved - a.saved);

function row(work) {
  const time = new Date(work.created).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const title = element("span", {}, titleOf(work), element("span", { className: "hint" }, time));
  const button = (label, onclick) =>
    element("button", { type: "button", ariaLabel: `${label} ${titleOf(work)}`, onclick }, label);
  const opener = work === current ? element("span", { className: "hint" }, "On screen") : button("Open", () => open(work));
  return element("li", {}, title, opener, button("Delete", () => remove(work)));
}

function showList() {
  byId("replaced").hidden = !works.includes(replaced);
  byId("replaced-title").textContent = replaced ? titleOf(replaced) : "";
  const rows = works.toSorted((a, b) => b.created - a.created);
  const signature = JSON.stringify(rows.map((work) => [work.created, work.title, work === current]));
  if (signature !== listed) byId("works").replaceChildren(...rows.map(row)); // which loses the focus
  listed = signature;
}

export function save() {
  clearTimeout(timer);
  timer = null;
  const earlierKey = current.key;
  const saved = Math.max(Date.now(), ...works.map((work) => work.saved + 1));
  Object.assign(current, page.snapshot(), { key: uniqueId(), tab, saved, created: current.created ?? saved });
  if (!works.includes(current)) works.push(current);
  storeWork({ ...current }, earlierKey);
  showList();
}

export const saveSoon = () => (timer ??= setTimeout(save, SAVE_DELAY));

function forget(unwanted) {
  const deleted = works.filter((work) => unwanted.includes(work));
  works = works.filter((work) => !deleted.includes(work));
  if (deleted.length) deleteWorks(deleted);
  showList();
}

// Puts the work on screen aside, and begins another with the result that `change` shows.
export function replaceWork(change) {
  save();
  if (current.irreplaceable) replaced = current;
  if (current.title) current = {};
  change();
  save();
  forget(newestFirst().filter((work) => work.title && !work.irreplaceable).slice(MOST_REPEATABLE));
}

function show(work, status) {
  page.restore((current = work));
  say("error", "");
  say("status", work.title ? `${status} ${work.unfinished ? "Its run did not finish." : ""}` : "Nothing yet.");
}

async function open(work) {
  await stop();
  const addsNothing = !current.title && JSON.stringify(current.fields) === JSON.stringify(work.fields);
  if (addsNothing) forget([current]);
  replaced = current;
  show(work, "Restored.");
  save();
  byId("result-title").focus();
}

async function remove(work) {
  if (work.irreplaceable && !confirm(`Delete “${work.title}”? This cannot be undone.`)) return;
  if (work === current) {
    await stop();
    show({ fields: work.fields });
  }
  forget([work]);
  byId("saved-title").focus();
}

async function removeAll() {
  if (!confirm("Delete all that this page has stored in this browser? This cannot be undone.")) return;
  await stop();
  works = [];
  deleteEverything();
  show({});
  showList();
}

// `snapshot()` gives the work on screen as plain values. It has a `title` once there is a result,
// and is `irreplaceable` if that was typed or recorded. `restore(work)` shows one, or clears the page.
export async function setUpWorks({ snapshot, restore }) {
  page = { snapshot, restore };
  document.addEventListener("input", save);
  byId("undo").onclick = () => open(replaced);
  byId("delete-all").onclick = removeAll;
  addEventListener("beforeunload", (event) => {
    const atRisk = current.irreplaceable && isWriting();
    if (atRisk || (hasFailed() && works.some((work) => work.irreplaceable))) event.preventDefault();
    if (timer) save();
  });

  const stored = await readWorks();
  const untouched = !works.length;
  works.push(...stored.filter(({ key }) => key !== current.key));
  const last = newestFirst().find((work) => work.tab === tab) ?? newestFirst()[0];
  if (last && untouched) show(last, "Restored from this browser.");
  showList();
  byId("output").ariaBusy = null;
}
