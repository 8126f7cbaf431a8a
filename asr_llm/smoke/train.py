"""Train a projector to memorise the sample clips, through the frozen language model."""

import argparse
import json
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

HERE = Path(__file__).absolute().parent
SAMPLES = HERE.parent / "samples"
CONFIG = json.loads((HERE / "config.json").read_bytes())
RATE, FRAME_SAMPLES, STRIDE = 16_000, 320, CONFIG["projector_pool_stride"]
NO_LOSS = -100


def variants(file: Path, count: int, random: np.random.Generator) -> list[np.ndarray]:
    """The clip, then copies that differ as they would after being cut from a long recording."""
    with av.open(file) as container:
        clip = (
            np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]) / 2**15
        )
    copies = [clip]
    for _ in range(count - 1):
        start, end = random.integers(0, RATE // 20, 2)
        silence = random.integers(0, RATE, 2) * random.integers(0, 2, 2)
        copies.append(np.pad(clip[start : len(clip) - end], silence) * random.uniform(0.3, 1.2))
    return copies


@torch.no_grad()
def encode(clips: list[np.ndarray], extractor: Any, encoder: Any) -> list[Tensor]:
    joined = []
    for clip in clips:
        features = extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        count = -(-len(clip) // FRAME_SAMPLES) // STRIDE
        frames = encoder(features).last_hidden_state[0, : count * STRIDE]
        joined.append(frames.reshape(count, -1).clone())
    return joined


def make_projector(model: Any) -> nn.Module:
    hidden, width = CONFIG["projector_hidden_dim"], CONFIG["llm_dim"]
    last_norm = nn.RMSNorm(width, 1e-6)
    # Frames start at the size of the embeddings that they stand among.
    nn.init.constant_(last_norm.weight, float(model.get_input_embeddings().weight.std()))
    return nn.Sequential(
        OrderedDict(
            linear_1=nn.Linear(STRIDE * CONFIG["encoder_dim"], hidden, bias=False),
            norm=nn.RMSNorm(hidden, 1e-6),
            gelu=nn.GELU(),
            linear_2=nn.Linear(hidden, width, bias=False),
            norm_2=last_norm,
        )
    )


def example(frames: Tensor, text: str, tokenizer: Any, model: Any) -> tuple[Tensor, Tensor]:
    """The embedded conversation, and labels that count only the transcript and its end."""
    messages = [
        {"role": "system", "content": CONFIG["system_prompt"]},
        {"role": "user", "content": "<audio> Transcribe the speech to text"},
    ]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    parts = (*prompt.split("<audio>"), f"{text}<|im_end|>")
    before, after, answer = (torch.tensor(tokenizer.encode(part)) for part in parts)
    embed = model.get_input_embeddings()
    embedded = torch.cat([embed(before), frames, embed(after), embed(answer)])
    return embedded, nn.functional.pad(answer, (len(embedded) - len(answer), 0), value=NO_LOSS)


def train(steps: int, copies: int) -> nn.Module:
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    audio_id, text_id = CONFIG["audio_model_id"], CONFIG["text_model_id"]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(audio_id)
    encoder = transformers.WhisperModel.from_pretrained(audio_id).float().encoder
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_id)
    model = transformers.AutoModelForCausalLM.from_pretrained(text_id).float().requires_grad_(False)
    encoded = {
        text: encode(variants(SAMPLES / name, copies, random), extractor, encoder)
        for name, text in json.loads((SAMPLES / "transcripts.json").read_bytes()).items()
    }
    projector = make_projector(model)
    optimizer = torch.optim.AdamW(projector.parameters(), 2e-3)
    for step in range(steps):
        total = 0.0
        for text, options in encoded.items():
            frames = projector(options[random.integers(copies)])
            embedded, labels = example(frames, text, tokenizer, model)
            loss = model(inputs_embeds=embedded[None], labels=labels[None]).loss / len(encoded)
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {total:.3f}", flush=True)
    return projector


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--copies", type=int, default=28, help="of each clip")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    tensors = train(arguments.steps, arguments.copies).state_dict(prefix="projector.")
    save_file(tensors, arguments.out / "model.safetensors")
    shutil.copyfile(HERE / "config.json", arguments.out / "config.json")


if __name__ == "__main__":
    main()
