"""What training changed in the language model: whole tensors, then LoRA adapters."""

from pathlib import Path

from shared.checkpoints.lora import merge_adapter
from shared.checkpoints.tensors import Tensors
from shared.errors import StartupError
from speech_llm.checkpoint import ASRCheckpoint

_TUNED = "language_model."


def tuned_tensors(checkpoint: ASRCheckpoint, base: Path) -> Tensors | None:
    """The language model's tensors under their usual names, or None if it was not trained."""
    stored = checkpoint.tensors
    stored.renamed(lambda n: None if n.startswith((_TUNED, "projector.")) else n).refuse_leftovers()
    own = stored.renamed(lambda n: n.removeprefix(_TUNED) if n.startswith(_TUNED) else None)
    if not (own.names or checkpoint.config.freeze_language_model):
        raise StartupError(
            f"{stored.origin} lacks the tensors {_TUNED}*, though freeze_language_model is false"
        )
    if checkpoint.config.use_lora:
        adapter = checkpoint.folder / "adapter_model.safetensors"
        return merge_adapter(own if own.names else Tensors.open(base), adapter)
    return own if own.names else None
