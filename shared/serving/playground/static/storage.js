// The browser's own database. Users keep work in it, so later releases must read what it holds.
import { config, say } from "./dom.js";

// One address may serve several models in turn, and each has a database of its own.
const NAME = `playground ${location.pathname} ${config.kind} ${config.model}`;
const NOT_STORED = "This browser could not store all of your work. Download what you need before you leave.";

const audioParts = new Map(); // what this page has stored, in case the browser could not
let [writes, failed] = [0, false];

export const uniqueId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;
export const isWriting = () => writes > 0;
export const hasFailed = () => failed;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function openDatabase() {
  const request = indexedDB.open(NAME, 1);
  request.onupgradeneeded = () => ["works", "audio"].forEach((name) => request.result.createObjectStore(name));
  const opened = await result(request);
  opened.onversionchange = () => opened.close();
  return opened;
}

const database = openDatabase();

async function read(name, keys) {
  try {
    return await result((await database).transaction(name).objectStore(name).getAll(keys));
  } catch {
    return []; // the first write then tells the user
  }
}

// Calls `change` with the named stores, in one transaction.
async function write(names, change) {
  writes++;
  try {
    const transaction = (await database).transaction(names, "readwrite");
    const ended = new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: resolve, onabort: reject }));
    await Promise.all([change(...names.map((name) => transaction.objectStore(name))), ended]);
  } catch {
    failed = true;
    say("not-stored", NOT_STORED);
  }
  writes--;
}

export const readWorks = () => read("works");

// Each version has a key of its own, so two tabs that change one work keep a copy each.
export const storeWork = (work, earlierKey) =>
  write(["works"], (works) => {
    works.put(work, work.key);
    if (earlierKey) works.delete(earlierKey);
    works.transaction.commit(); // at once, since the page may be closing
  });

const partsOf = (id) => IDBKeyRange.bound([id, 0], [id, Infinity]);

// Audio is kept apart from the works, which share it, and in parts, so that a recording can grow.
export function storeAudio(id, part) {
  if (!audioParts.has(id)) audioParts.set(id, []);
  const number = audioParts.get(id).push(part);
  write(["audio"], (audio) => audio.put(part, [id, number]));
}

export const readAudio = async (id) => audioParts.get(id) ?? read("audio", partsOf(id));

// Their audio goes too, unless another work has it.
export const deleteWorks = (deleted) =>
  write(["works", "audio"], async (works, audio) => {
    for (const { key } of deleted) works.delete(key);
    const used = new Set((await result(works.getAll())).map((work) => work.audio?.id));
    for (const [id] of await result(audio.getAllKeys())) if (!used.has(id)) audio.delete(partsOf(id));
  });

export const deleteEverything = () => write(["works", "audio"], (...stores) => stores.forEach((store) => store.clear()));
