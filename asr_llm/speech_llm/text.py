"""`normalize`: Whisper's English normaliser, and then statistical re-casing."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path

from shared.checkpoints.json_files import read_json

# British to American spellings: normalizer.json of openai/whisper-tiny (OpenAI, Apache-2.0).
_SPELLINGS = Path(__file__).with_name("spellings.json")
_loading = threading.Lock()


def normalizer() -> Callable[[str], str]:
    """The first call loads the casing tables from their package, which takes seconds."""
    with _loading:
        return _load()


@functools.cache
def _load() -> Callable[[str], str]:
    from nltk.tokenize import word_tokenize
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    from speech_llm.casing import CompactTrueCaser

    standardize, caser = EnglishTextNormalizer(read_json(_SPELLINGS)), CompactTrueCaser()

    def normalize(text: str) -> str:
        # No full stop is left by now, so the sentence splitter, which is a download, has no work.
        words = word_tokenize(standardize(text), preserve_line=True)
        return str(caser.detknzr.detokenize(caser.get_true_case_from_tokens(words)))

    return normalize
