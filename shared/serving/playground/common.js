// What every kind of model shares. Users' and models' text only ever goes in as text nodes.
const byId = (id) => document.getElementById(id);
const base = new URL(".", location.href).href;
const needsKey = document.body.dataset.needsKey === "true";
const pythonKey = needsKey ? 'os.environ["API_KEY"]' : '"unused"';
let controller;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const curlJson = (body) => ["-H 'Content-Type: application/json'", `-d ${shellQuoted(JSON.stringify(body))}`];
const openAiClient = `client = OpenAI(base_url="${base}v1", api_key=${pythonKey})`;

function showCalls(path, curlOptions, pythonLines) {
  const key = needsKey ? ['-H "Authorization: Bearer $API_KEY"'] : [];
  byId("curl").textContent = [`curl ${shellQuoted(base + path)}`, ...key, ...curlOptions].join(" \\\n  ");
  byId("python").textContent = [...(needsKey ? ["import os"] : []), ...pythonLines].join("\n");
}

async function post(path, body) {
  const isForm = body instanceof FormData;
  const headers = new Headers(isForm ? {} : { "Content-Type": "application/json" });
  if (needsKey) headers.set("Authorization", `Bearer ${byId("key").value}`);
  const options = { method: "POST", headers, body: isForm ? body : JSON.stringify(body) };
  const response = await fetch(base + path, { ...options, signal: controller.signal });
  if (response.status === 401) throw new Error("The API key is missing or wrong.");
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    throw new Error(error?.message ?? error ?? `The server answered with status ${response.status}.`);
  }
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", part; !(part = await reader.read()).done; ) {
    const blocks = (held + part.value).split("\n\n");
    held = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

// Runs one piece of work, which may give a remark for the status line.
async function attempt(work) {
  controller?.abort();
  const own = (controller = new AbortController());
  const started = performance.now();
  const show = (status, error = "", busy = false) => {
    if (controller !== own) return;
    byId("status").textContent = status;
    Object.assign(byId("error"), { textContent: error, hidden: !error });
    byId("go").disabled = busy;
    byId("stop").hidden = !busy;
  };
  show("Working…", "", true);
  try {
    const remark = (await work()) ?? "";
    show(`Done in ${((performance.now() - started) / 1000).toFixed(1)} s. ${remark}`);
  } catch (error) {
    if (own.signal.aborted) show("Stopped.");
    else show("", error instanceof TypeError ? "The server cannot be reached." : error.message);
  }
}

function setUp(action, run, describe) {
  for (const part of document.querySelectorAll("[data-for]")) {
    part.hidden = part.dataset.for !== document.body.dataset.kind;
  }
  byId("key-field").hidden = !needsKey;
  byId("go").textContent = action;
  byId("stop").onclick = () => controller.abort();
  byId("form").oninput = describe;
  byId("form").onsubmit = (event) => {
    event.preventDefault();
    byId("result").replaceChildren();
    attempt(run);
  };
  describe();
}
