// Requests to the page's own server. Each failure becomes an Error that a user can read.
import { byId, config } from "./dom.js";

export const base = new URL(".", location.href).href;

const WRONG_KEY = "The API key is missing or wrong.";
export const UNREACHABLE = "The server cannot be reached.";
const CUT_SHORT = "The connection ended before the reply did.";

const key = () => byId("key").value.trim();

function headers() {
  if (!config.needsKey) return {};
  if (/\p{Cc}/u.test(key())) throw new Error(WRONG_KEY);
  // A header holds bytes, so a key that is not ASCII goes as UTF-8, as curl would send it.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key()))}` };
}

function refusal(status, text) {
  if (status === 401) return new Error(WRONG_KEY);
  try {
    const { error } = JSON.parse(text);
    return new Error(error.message ?? error);
  } catch {
    return new Error(`The server answered with status ${status}.`); // as a proxy may, in HTML
  }
}

export async function get(path, signal) {
  const response = await fetch(base + path, { headers: headers(), signal }).catch(() => null);
  if (!response) throw new Error(UNREACHABLE);
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

// Gives the reply's text. It uses XMLHttpRequest, since fetch cannot report an upload's progress.
export function post(path, body, { signal, onUpload, onText } = {}) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    const isForm = body instanceof FormData;
    request.open("POST", base + path);
    if (!isForm) request.setRequestHeader("Content-Type", "application/json");
    for (const [name, value] of Object.entries(headers())) request.setRequestHeader(name, value);
    request.upload.onprogress = ({ loaded, total }) => onUpload?.(loaded / total);
    request.onprogress = () => {
      try {
        if (request.status === 200) onText?.(request.responseText);
      } catch (error) {
        reject(error);
        request.abort();
      }
    };
    request.onload = () => {
      request.onprogress();
      if (request.status === 200) resolve(request.responseText);
      else reject(refusal(request.status, request.responseText));
    };
    let answered = false;
    request.onreadystatechange = () => (answered ||= request.status > 0);
    request.onerror = request.onabort = () => reject(new Error(answered ? CUT_SHORT : UNREACHABLE));
    signal?.addEventListener("abort", () => request.abort());
    request.send(isForm ? body : JSON.stringify(body));
  });
}

// Calls `onEvent` with each server-sent event of the reply.
export async function stream(path, body, onEvent, options) {
  let read = 0;
  let ended = false;
  function onText(text) {
    for (let end; (end = text.indexOf("\n\n", read)) >= 0; read = end + 2) {
      if (text[read] === ":") continue; // a comment, which keeps the connection alive
      const data = text.slice(read + "data: ".length, end);
      if ((ended = data === "[DONE]")) continue;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      onEvent(event);
    }
  }
  await post(path, body, { ...options, onText });
  if (!ended) throw new Error(CUT_SHORT);
}

// A browser cannot give a WebSocket headers, so the key goes in a subprotocol, as with OpenAI.
export function openSocket(path, query) {
  const escaped = encodeURIComponent(key()).replaceAll("(", "%28").replaceAll(")", "%29");
  const protocols = ["realtime", ...(config.needsKey ? [`openai-insecure-api-key.${escaped}`] : [])];
  return new WebSocket(`${base.replace("http", "ws")}${path}?${new URLSearchParams(query)}`, protocols);
}
