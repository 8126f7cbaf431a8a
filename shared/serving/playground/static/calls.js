// The curl and Python calls that repeat the page's request. They never hold the key itself.
import { base } from "./api.js";
import { byId, config, copy, onClick } from "./dom.js";

const pythonKey = config.needsKey ? 'os.environ["API_KEY"]' : '"unused"';

export const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export const curlJson = (body) => ["-H 'Content-Type: application/json'", `-d ${shellQuoted(JSON.stringify(body, null, 2))}`];

export function python(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object" || Array.isArray(value)) return JSON.stringify(value);
  return `{${Object.entries(value).map(([name, one]) => `${python(name)}: ${python(one)}`).join(", ")}}`;
}

export const pythonHeaders = config.needsKey ? `{"Authorization": "Bearer " + ${pythonKey}}` : null;

export const openAiClient = [
  "from openai import OpenAI",
  "",
  `client = OpenAI(base_url=${python(`${base}v1`)}, api_key=${pythonKey})`,
];

// A call through OpenAI's client. It has arguments for the `known` names, and the rest are extras.
export function openAiCall(method, options, known, ...first) {
  const given = Object.entries(options);
  const extras = given.filter(([name]) => !known.includes(name));
  const named = given.filter(([name]) => known.includes(name));
  if (extras.length) named.push(["extra_body", Object.fromEntries(extras)]);
  const lines = [...first, 'model="any"', ...named.map(([name, value]) => `${name}=${python(value)}`)];
  return [...openAiClient, `reply = client.${method}.create(`, ...lines.map((line) => `    ${line},`), ")"];
}

export function showCommands(shellTitle, shellLines, pythonLines) {
  byId("shell-title").textContent = shellTitle;
  byId("curl").textContent = shellLines.join(" \\\n  ");
  byId("python").textContent = [...(config.needsKey ? ["import os"] : []), ...pythonLines].join("\n");
}

export function showCalls(path, curlOptions, pythonLines) {
  const key = config.needsKey ? ['-H "Authorization: Bearer $API_KEY"'] : [];
  showCommands("With curl", [`curl ${shellQuoted(base + path)}`, ...key, ...curlOptions], pythonLines);
}

for (const id of ["curl", "python"]) {
  const button = byId(`copy-${id}`);
  onClick(button, () => copy(button, byId(id).textContent));
}
