"""The decoder that scores given texts. Eight bits can put a token's log-probability off by 0.8."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from loguru import logger

from gpt_serving.checkpoint import file_versions
from gpt_serving.weights import Checkpoint, load_decoder, open_checkpoint
from shared.errors import RequestError
from shared.models.decoder import Decoder
from shared.runtime.memory import return_freed_memory


class ScoringDecoder:
    """By default a CPU scores in float32, on weights that are read when it first has to."""

    def __init__(self, checkpoint: Checkpoint, generating: Decoder) -> None:
        # Holding the checkpoint itself would hold a pickle's tensors in memory.
        self._file, self._versions = checkpoint.file, checkpoint.versions
        self._vocabulary, runtime = generating.vocabulary, generating.runtime
        settings = replace(runtime.settings, dtype="float32")
        self._runtime = replace(runtime, dtype=torch.float32, int8=False, settings=settings)
        keeps_precision = runtime.on_gpu or runtime.settings.dtype != "auto"
        in_float32 = generating.cache_dtype == torch.float32
        self._decoder = generating if keeps_precision or in_float32 else None
        self._loading = threading.Lock()

    def get(self) -> Decoder:
        """Call this before submitting a request, so that loading holds up no other request."""
        with self._loading:
            if self._decoder is None:
                # On a thread that then ends, and its OpenMP pool too: idle, that slows the model.
                with ThreadPoolExecutor(1) as thread:
                    self._decoder = thread.submit(self._load).result()
                return_freed_memory()
            return self._decoder

    def _load(self) -> Decoder:
        self._check_unchanged()
        logger.info("Loading the weights in float32, to score texts")
        decoder = load_decoder(open_checkpoint(self._file), self._vocabulary, self._runtime)
        self._check_unchanged()
        return decoder

    def _check_unchanged(self) -> None:
        if file_versions(self._file) != self._versions:
            raise RequestError(
                "The checkpoint has changed on disk since start-up, so the scores would be another "
                "model's. Start the endpoint again. With DTYPE=float32 it reads the file only once"
            )
