"""Small random Parakeet and wav2vec2 checkpoints, and what transformers makes of them."""

import itertools
import json
import string

import numpy as np
import torch
from tokenizers import Tokenizer, models

from shared.runtime.device import choose_runtime
from shared.runtime.work import run_to_end
from shared.settings import Settings
from shared.speech.frames.model import FrameModel

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
PARAKEETS = ("parakeet_tdt", "parakeet_rnnt", "parakeet_ctc")
KINDS = (*PARAKEETS, "wav2vec2", "xls_r", "mms")

_PIECES = ["<unk>", "▁", ".", *string.ascii_lowercase, *(f"▁{x}" for x in "aeiost"), "<blank>"]
_LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]


def _parakeet(kind, folder):
    import transformers

    older = kind != "parakeet_tdt"  # which have biases, 80 bins and a scaled input
    encoder = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    encoder |= {"intermediate_size": 128, "subsampling_conv_channels": 16}
    encoder |= {"attention_bias": older, "convolution_bias": older, "scale_input": older}
    encoder["num_mel_bins"] = bins = 80 if older else 128
    transformers.ParakeetFeatureExtractor(feature_size=bins).save_pretrained(folder)
    numbers = {piece: number for number, piece in enumerate(_PIECES)}
    Tokenizer(models.BPE(numbers, [])).save(str(folder / "tokenizer.json"))
    head, blank = kind.removeprefix("parakeet_").upper(), len(_PIECES) - 1
    sizes = {"blank_token_id": blank, "decoder_hidden_size": 32, "pad_token_id": 0}
    config = getattr(transformers, f"Parakeet{head}Config")(
        encoder_config=encoder,
        vocab_size=len(_PIECES),
        **({"pad_token_id": blank} if head == "CTC" else sizes),
    )
    model = getattr(transformers, f"ParakeetFor{head}")(config)
    if head != "CTC":
        model.generation_config.decoder_start_token_id = blank
        durations = range(len(_PIECES), model.joint.head.out_features)
        model.generation_config.suppress_tokens = [*durations] or None
    return model


def _wav2vec2(kind, folder):
    import transformers

    large = kind != "wav2vec2"
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    numbers = {letter: number for number, letter in enumerate(_LETTERS)}
    if kind == "mms":
        numbers = {"eng": numbers, "fra": {x.lower(): n for x, n in numbers.items()}}
        (folder / "tokenizer_config.json").write_text('{"target_lang": "eng"}')
    (folder / "vocab.json").write_text(json.dumps(numbers))
    config = transformers.Wav2Vec2Config(
        vocab_size=len(_LETTERS),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=128,
        conv_dim=[32] * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        conv_bias=large,
        do_stable_layer_norm=large,
        feat_extract_norm="layer" if large else "group",
        adapter_attn_dim=8 if kind == "mms" else None,
    )
    return transformers.Wav2Vec2ForCTC(config)


@torch.no_grad()
def randomized(tensors):
    """Large enough that every part matters, with no norm at 1 and no bias at 0."""
    for name, tensor in tensors.items():
        if tensor.dim() > 1:
            tensor.normal_(0, 1 if "embedding" in name else 1.4 * tensor[0].numel() ** -0.5)
            if "original0" not in name:  # or every frame would give much the same
                tensor -= tensor.flatten(1).mean(1).view(-1, *[1] * (tensor.dim() - 1))
            if any(part in name for part in ("linear2", "o_proj", "conv2", "out_proj", "output_")):
                tensor /= 4
        elif name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.1)
    return tensors


def random_checkpoint(kind, folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = (_parakeet if kind in PARAKEETS else _wav2vec2)(kind, folder).eval()
    tensors = randomized(model.state_dict())
    if "joint.head.bias" in tensors:  # as in speech, blanks are common
        tensors["joint.head.bias"][len(_PIECES) - 1] += 2 if kind == "parakeet_tdt" else 3
        tensors["joint.head.bias"][len(_PIECES) :][:1] -= 4  # and a duration of 0 is not
    model.save_pretrained(folder)
    return folder


def load(folder, dtype="float32", device="cpu"):
    return FrameModel(folder, choose_runtime(Settings(device=device, dtype=dtype)).for_encoders)


@torch.inference_mode()
def emissions(model, clips):
    return run_to_end(model.search(run_to_end(model.encoder(clips))))


@torch.inference_mode()
def reference(folder, clips, **loading):
    """For each clip, transformers' tokens with the frame of each, and its encoder's last rows."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, **loading)
    extractor, found = transformers.AutoFeatureExtractor.from_pretrained(folder), []
    for clip in clips:
        inputs = extractor(clip, sampling_rate=16_000, return_tensors="pt")
        count = None
        if config.model_type in PARAKEETS:
            encoded = model.encoder(**inputs)
            count = int(encoded.attention_mask.sum())
        if config.architectures[0].endswith("CTC"):
            rows, blank = model(**inputs).logits[0, :count], config.pad_token_id
            runs = [
                (token, len([*run])) for token, run in itertools.groupby(rows.argmax(1).tolist())
            ]
            tokens, frames = zip(*runs, strict=True)
        else:
            rows, blank = (
                model.encoder_projector(encoded.last_hidden_state)[0, :count],
                config.blank_token_id,
            )
            output = model.generate(
                **inputs, return_dict_in_generate=True, max_new_tokens=11 * count
            )
            tokens, frames = output.sequences[0].tolist(), output.durations[0].tolist()
        starts = np.cumsum([0, *frames]).tolist()
        found.append(
            ([pair for pair in zip(tokens, starts, strict=False) if pair[0] != blank], rows)
        )
    return found
