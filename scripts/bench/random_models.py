"""Checkpoints of real sizes with random weights and made-up vocabularies, for a machine offline."""

import itertools
import string
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from bench.harness import CACHE

# The shapes of large-v3-turbo, large-v3, BERT-base and gpt2-medium, and small ones for a dry run.
_SIZES: dict[str, dict[str, tuple[int, ...]]] = {
    "whisper": {"real": (1280, 20, 32, 4), "small": (128, 2, 1, 1)},
    # Random weights never stop, so its few positions end every server's text at a clip's length.
    "whisper-large": {"real": (1280, 20, 32, 32, 32), "small": (128, 2, 1, 2, 32)},
    "classifier": {"real": (768, 12, 12), "small": (128, 2, 1)},
    "gpt": {"real": (1024, 16, 24), "small": (128, 2, 1)},
}
_WHISPER_TASKS = "translate transcribe startoflm startofprev nospeech notimestamps"
_WHISPER_TEXT_TOKENS, _WHISPER_TIMESTAMPS, _GPT_TEXT_TOKENS, _BERT_TOKENS = (
    50_257,
    1501,
    50_256,
    30_522,
)


def made_up_words() -> Iterator[str]:
    for length in itertools.count(2):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def _byte_level(count: int, special: list[str]) -> Any:
    words = (f"Ġ{word}" for word in made_up_words())
    tokens = itertools.islice(
        itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), count
    )
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, itertools.count())), [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>"
    )


def _whisper(width: int, heads: int, encoder: int, decoder: int, positions: int = 448) -> list[Any]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    special = ["endoftext", "startoftranscript", *LANGUAGES, *_WHISPER_TASKS.split()]
    sizes = {"d_model": width, "encoder_layers": encoder, "decoder_layers": decoder}
    sizes["max_target_positions"] = positions
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_attention_heads": heads, f"{side}_ffn_dim": 4 * width}
    vocabulary = _WHISPER_TEXT_TOKENS + len(special) + _WHISPER_TIMESTAMPS
    config = transformers.WhisperConfig(vocab_size=vocabulary, num_mel_bins=128, **sizes)
    return [
        transformers.WhisperForConditionalGeneration(config).half(),
        _byte_level(_WHISPER_TEXT_TOKENS, special),
        transformers.WhisperFeatureExtractor(feature_size=128),
    ]


def _classifier(width: int, heads: int, layers: int) -> list[Any]:
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    tokens = itertools.islice(itertools.chain(special.values(), made_up_words()), _BERT_TOKENS)
    tokenizer = Tokenizer(models.WordPiece(dict(zip(tokens, itertools.count())), unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    config = transformers.BertConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_hidden_layers=layers,
    )
    return [
        transformers.BertForSequenceClassification(config),
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special),
    ]


def _gpt(width: int, heads: int, layers: int) -> list[Any]:
    config = transformers.GPT2Config(n_embd=width, n_head=heads, n_layer=layers)
    return [transformers.GPT2LMHeadModel(config), _byte_level(_GPT_TEXT_TOKENS, ["endoftext"])]


def random_model(kind: str, size: str, device: str = "cpu") -> str:
    """Its folder, which is written once. A GPU draws the weights far sooner."""
    folder = CACHE / f"random-{kind}-{size}"
    if not (folder / "tokenizer.json").exists():
        transformers.set_seed(0)
        builders: dict[str, Any] = {"whisper": _whisper, "classifier": _classifier, "gpt": _gpt}
        with torch.device(device):
            parts = builders[kind.partition("-")[0]](*_SIZES[kind][size])
        while parts:
            parts.pop(0).save_pretrained(folder)
        torch.cuda.empty_cache()
    return str(folder)
