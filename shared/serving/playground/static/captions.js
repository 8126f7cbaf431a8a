// Live captions: the microphone's samples go to /v1/realtime, and each turn comes back as a line.
import { openSocket } from "./api.js";
import { untilStopped } from "./runs.js";
import { addLine } from "./transcript.js";

const REFUSED = "The server refused a live session. It may have too many, or an option may not suit one.";

// Sends the stream's samples to `onSamples`. Gives a function that sends the last of them.
async function capture(context, stream, onSamples) {
  await context.audioWorklet.addModule(new URL("pcm-worklet.js", import.meta.url));
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const worklet = new AudioWorkletNode(context, "pcm", mono);
  const source = context.createMediaStreamSource(stream);
  const flushed = Promise.withResolvers();
  worklet.port.onmessage = ({ data: { samples, last } }) => {
    if (samples.length) onSamples(samples);
    if (last) flushed.resolve();
  };
  source.connect(worklet);
  return () => {
    source.disconnect();
    worklet.port.postMessage("flush");
    return flushed.promise;
  };
}

class Session {
  #turns = new Map(); // the lines that await their final text, by their item's id
  #seconds = 0; // of audio sent
  #ready = Promise.withResolvers();
  #ended = Promise.withResolvers();
  #cleared = false;
  failures = 0; // of turns

  // Options that `session.update` takes go there, since a browser hides why a socket was refused.
  constructor({ language, languages, prompt, keywords, ...query }, rate, grew) {
    const input = { format: { type: "audio/pcm", rate }, transcription: { language, languages, prompt, keywords } };
    let closing = REFUSED;
    this.rate = rate;
    this.ended = this.#ended.promise;
    this.ready = Promise.race([this.#ready.promise, this.ended]);
    this.socket = openSocket("v1/realtime", query);
    this.socket.onopen = () => {
      closing = "The server ended the live session.";
      this.#send("session.update", { session: { type: "transcription", audio: { input } } });
    };
    this.socket.onclose = () => this.#ended.reject(new Error(closing));
    this.socket.onmessage = ({ data }) => {
      this.#receive(JSON.parse(data));
      if (this.#cleared && !this.#turns.size) this.#ended.resolve();
      grew();
    };
  }

  #send(type, fields) {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify({ type, ...fields }));
  }

  append(samples) {
    this.#seconds += samples.length / this.rate;
    const bytes = Array.from(new Uint8Array(samples.buffer), (byte) => String.fromCharCode(byte));
    this.#send("input_audio_buffer.append", { audio: btoa(bytes.join("")) });
  }

  // The server answers in order, so once it has cleared the buffer, no further turn can begin.
  finish() {
    this.#send("input_audio_buffer.commit");
    this.#send("input_audio_buffer.clear");
  }

  #turn(id, start = this.#seconds) {
    if (!this.#turns.has(id)) this.#turns.set(id, addLine({ segment: { start, end: start, text: "" } }));
    return this.#turns.get(id);
  }

  #receive(event) {
    const kind = event.type.split(".").at(-1);
    if (kind === "updated") this.#ready.resolve();
    if (kind === "cleared") this.#cleared = true;
    if (kind === "error" && event.error.code !== "input_audio_buffer_commit_empty") {
      this.#ended.reject(new Error(event.error.message));
    }
    if (!event.item_id) return;
    const line = this.#turn(event.item_id, kind === "speech_started" ? event.audio_start_ms / 1000 : undefined);
    if (kind === "speech_stopped") line.stoppedAt = event.audio_end_ms / 1000;
    if (kind === "committed") line.stoppedAt ??= this.#seconds;
    line.segment.end = Math.max(line.segment.start, line.stoppedAt ?? this.#seconds);
    if (kind === "delta") line.grow(event.delta);
    if (kind === "completed") line.finish(event.transcript, event.languages?.[0]?.code);
    if (kind === "failed") {
      line.fail(event.error.message);
      this.failures++;
    }
    if (kind === "completed" || kind === "failed") this.#turns.delete(event.item_id);
  }

  // What has been heard of an unfinished turn is kept.
  close() {
    this.socket.onmessage = null;
    this.socket.close();
    for (const line of this.#turns.values()) line.finish();
  }
}

// Captions the stream until `finished`. `onListening` is called as the first sample is taken.
// Gives a remark for the status line.
export async function caption(stream, options, { finished, onListening, signal, report, grew }) {
  const context = new AudioContext();
  const session = new Session(options, context.sampleRate, grew);
  try {
    await untilStopped(session.ready, signal);
    const flush = await capture(context, stream, (samples) => session.append(samples));
    onListening();
    report("Listening…");
    await untilStopped(Promise.race([finished, session.ended]), signal);
    report("Finishing the last line…");
    await untilStopped(flush(), signal);
    session.finish();
    await untilStopped(session.ended, signal);
    return session.failures ? `Turns that failed, and are marked: ${session.failures}.` : "";
  } finally {
    session.close();
    context.close();
  }
}
