"""Facts about the Whisper models that OpenAI released, which a checkpoint may not carry."""

from typing import Any

ENGLISH_VOCABULARY = 51864
TOKENIZER_REPOS = {
    ENGLISH_VOCABULARY: "openai/whisper-tiny.en",
    51865: "openai/whisper-tiny",
    51866: "openai/whisper-large-v3",
}

HeadsByLayer = dict[int, tuple[int, ...]]  # by decoder layer

# The cross-attention heads that follow the words, as the openai-whisper package (MIT) lists them,
# by width, decoder layers and vocabulary.
# fmt: off
_ALIGNMENT_HEADS: dict[tuple[int, int, int], HeadsByLayer] = {
    (384, 4, 51864): {1: (0,), 2: (0, 5), 3: (0, 1, 2, 3, 4)},
    (384, 4, 51865): {2: (2,), 3: (0, 2, 3, 4, 5)},
    (512, 6, 51864): {3: (3,), 4: (7,), 5: (1, 5, 7)},
    (512, 6, 51865): {3: (1,), 4: (2, 3, 7), 5: (1, 2, 4, 6)},
    (768, 12, 51864): {
        6: (6,), 7: (0, 3, 8), 8: (2, 5, 7), 9: (0, 4, 8, 10), 10: (0, 1, 2, 3, 6, 11), 11: (2, 4),
    },
    (768, 12, 51865): {5: (3, 9), 8: (0, 4, 7, 8), 9: (0, 7, 9), 10: (5,)},
    (1024, 24, 51864): {
        11: (4,), 14: (1, 12, 14), 15: (4,), 16: (0, 4, 9), 17: (12, 14), 18: (7, 10, 15),
        20: (0, 3, 9, 14), 21: (12,),
    },
    (1024, 24, 51865): {13: (15,), 15: (4, 15), 16: (1,), 20: (0,), 23: (4,)},
    (1280, 32, 51866): {
        7: (0,), 10: (17,), 12: (18,), 13: (12,), 16: (1,), 17: (14,), 19: (11,), 21: (4,),
        24: (1,), 25: (6,),
    },
    (1280, 4, 51866): {2: (4, 11), 3: (3, 6, 11, 14)},
}
TURBO_SIZES = (1280, 4, 51866)
# large-v1 and large-v2 have the same sizes, so only the start of a file's SHA-256 tells them apart.
LARGE_SIZES = (1280, 32, 51865)
LARGE_HEADS: dict[str, HeadsByLayer] = {
    "e4b87e7e": {9: (19,), 11: (2, 4, 17), 22: (7, 11, 17), 23: (2, 15)},
    "81f7c96c": {
        10: (12,), 13: (17,), 16: (11, 12, 13), 17: (15, 16), 18: (4, 11, 19), 19: (11,),
        21: (2, 3), 22: (3, 9, 12), 23: (5, 7, 13), 25: (5,), 26: (1, 12), 27: (15,),
    },
}
# fmt: on


def sizes_of(config: dict[str, Any]) -> tuple[int, int, int]:
    return config["d_model"], config["decoder_layers"], config["vocab_size"]


def as_pairs(heads: HeadsByLayer) -> list[list[int]]:
    return [[layer, head] for layer, own in heads.items() for head in own]


def released_heads(config: dict[str, Any]) -> list[list[int]]:
    """Those of the released model with these sizes, if there is just one."""
    return as_pairs(_ALIGNMENT_HEADS.get(sizes_of(config), {}))


def feature_settings(config: dict[str, Any]) -> dict[str, Any]:
    """preprocessor_config.json, which vLLM needs. Its other settings are the same for all."""
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": config.get("num_mel_bins", 80),
        "processor_class": "WhisperProcessor",
    }
