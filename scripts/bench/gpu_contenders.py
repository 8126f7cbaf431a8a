"""The GPU benchmark's engines that run in a process of their own, and our errors beside float32."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.harness import load_handler

BEAMS, NEW_TOKENS = 6, 128
GPT_PARAMETERS = {"num_return_sequences": 1, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}


def our_whisper(weights: str) -> Callable[[Any], float]:
    from shared.options import Parameters

    handler = load_handler("whisper_fr", weights)
    default = handler.read_options(Parameters({"parameters": {"language": "en"}}))

    def transcribe(task: tuple[str, int]) -> float:
        options = replace(default, retries=False, beams=BEAMS, max_new_tokens=task[1])
        return handler.pipeline.start(Path(task[0]).read_bytes(), options).result()[0].seconds

    return transcribe


def faster_whisper(weights: str, device: str) -> Callable[[Any], int]:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    precision = "float16" if device == "cuda" else "int8"
    pipeline = BatchedInferencePipeline(WhisperModel(weights, device, compute_type=precision))
    options = {"language": "en", "beam_size": BEAMS, "batch_size": 16}
    return lambda task: len(
        list(pipeline.transcribe(task[0], max_new_tokens=task[1], **options)[0])
    )


def stock_gpt(weights: str, device: str, dtype: str) -> Callable[[str], int]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(weights)
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=dtype).to(device)
    model.generation_config.eos_token_id = None

    def generate(prompt: str) -> int:
        ids = tokenizer(prompt, return_tensors="pt").input_ids.to(device)
        return len(model.generate(ids, do_sample=True, max_new_tokens=NEW_TOKENS).tolist())

    return generate


def _error(logits: Any, tokens: list[int], logprobs: list[float]) -> float:
    """The mean distance of our log-probabilities from those of float32's last `logits`."""
    exact = logits[0, -len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens].cpu()
    return float((exact - exact.new_tensor(logprobs)).abs().mean())


def gpt_error(weights: str, device: str) -> Callable[[str], float]:
    import torch
    from transformers import AutoModelForCausalLM

    handler = load_handler("custom_gpt", weights)
    model = AutoModelForCausalLM.from_pretrained(weights, dtype="float32").to(device)

    @torch.inference_mode()
    def error(prompt: str) -> float:
        pieces = handler.complete([prompt], GPT_PARAMETERS | {"details": True})
        new = [token for piece in pieces for token in piece.tokens]
        ids = [*handler.tokenizer.tokenize(prompt), *(token.id for token in new)]
        logits = model(torch.tensor([ids[:-1]], device=device)).logits
        return _error(logits, ids[-len(new) :], [token.logprob for token in new])

    return error


def whisper_error(weights: str, device: str) -> Callable[[str], float]:
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    from shared.audio.chunks import Chunk
    from shared.audio.inputs import AudioLimits, read_audio
    from shared.speech.engine import Decode, SpeechOptions

    engine = load_handler("whisper_fr", weights).pipeline.engine
    model = WhisperForConditionalGeneration.from_pretrained(weights, dtype="float32").to(device)
    extract = WhisperFeatureExtractor.from_pretrained(weights)
    options = SpeechOptions("en", max_new_tokens=48, suppress_tokens=False, retries=False)

    @torch.inference_mode()
    def error(file: str) -> float:
        samples = read_audio(Path(file).read_bytes(), AudioLimits())[0].samples()
        request = engine.model.request(Decode(Chunk(0, samples), options))
        engine._thread.map([request])  # a Decoding would leave out the special tokens
        (said,), features = request.sequences, extract(samples, sampling_rate=16_000)
        ids = torch.tensor([[*request.prompt_tokens, *said.tokens[:-1]]], device=device)
        heard = torch.from_numpy(features.input_features[0])[None].to(device)
        return _error(model(heard, decoder_input_ids=ids).logits, said.tokens, said.logprobs)

    return error
