// Runs on the audio thread, and posts its input as 16-bit samples, a tenth of a second at a time.
class PcmWorklet extends AudioWorkletProcessor {
  #block = new Int16Array(Math.round(sampleRate / 10));
  #filled = 0;

  constructor() {
    super();
    this.port.onmessage = () => this.#post(true); // the page asks for the rest
  }

  #post(last) {
    this.port.postMessage({ samples: this.#block.slice(0, this.#filled), last });
    this.#filled = 0;
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#block[this.#filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.#filled === this.#block.length) this.#post(false);
    }
    return true;
  }
}

registerProcessor("pcm", PcmWorklet);
