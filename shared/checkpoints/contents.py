"""Say what a path holds. This reads only names and small files, and never imports torch."""

import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from loguru import logger

from shared.checkpoints import mms, refusals
from shared.checkpoints.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig
from shared.checkpoints.locating import WEIGHTS
from shared.checkpoints.refusals import ModelKind
from shared.checkpoints.source import ModelFiles
from shared.errors import StartupError

LLM_C_MAGIC = struct.pack("<i", 20240326)

_CHECKPOINT = re.compile(r"(checkpoint-\d+|last-checkpoint)/.*")
_STATE = "trainer_state.json"
_OTHER_WEIGHTS = ("*.safetensors", "*.pt", "*.pth", "*.bin", "*.onnx")


@dataclass(frozen=True)
class Contents:
    kind: ModelKind
    source: ModelFiles  # the folder with the weights
    run: ModelFiles | None  # the Trainer's output folder, if the weights are one of its checkpoints
    config: dict[str, Any]  # empty where no config.json says
    # "saved" is any format that the endpoint's own loader reads. The others are converted first.
    format: Literal["saved", "adapter", "openai", "llm.c", "mms"] = "saved"
    file: str = ""  # the weights, in the formats that have just one
    base: ModelFiles | None = None  # of an adapter


def identify(name: str, kind: ModelKind, revision: str | None = None) -> Contents:
    """Raises StartupError for a model that this kind of endpoint cannot serve."""
    source, run = _choose_checkpoint(ModelFiles.open(name, revision))
    refusals.check_format(source, kind)
    saved = source.find_weights(*WEIGHTS)
    if kind != "asr_llm" and source.find(ADAPTER_CONFIG):  # tiny-audio merges its own adapter
        if source.find_weights(*ADAPTER_WEIGHTS):
            return _adapter(source, run, kind)
        if not source.lone_file:
            raise StartupError(
                f"{source} has {ADAPTER_CONFIG}, but {ADAPTER_WEIGHTS[0]} is missing. "
                f"Restore it, or delete {ADAPTER_CONFIG} if the adapter is already merged"
            )
    config = source.json("config.json")
    refusals.check_family(source, config, kind)
    if kind == "classifier":
        refusals.check_head(source, config)
    if kind == "gpt" and saved:
        refusals.check_language_model(source, config)
    if kind == "whisper" and not saved and (found := source.find_weights("*.pt")):
        return Contents(kind, source, run, {}, "openai", only_checkpoint(source, found))
    if kind == "gpt" and not saved and (found := _llm_c_files(source)):
        return Contents(kind, source, run, {}, "llm.c", only_checkpoint(source, found))
    if adapter := mms.other_adapter(source, config):
        return Contents(kind, source, run, config, "mms", adapter)
    return Contents(kind, source, run, config)


def only_checkpoint(source: object, files: list[str]) -> str:
    if len(files) > 1:
        names = ", ".join(files[:5])
        raise StartupError(
            f"{source} has several checkpoints ({names}): keep one, or name the file"
        )
    return files[0]


def _llm_c_files(source: ModelFiles) -> list[str]:
    """Training writes one for each step. An export writes the same model in two precisions."""
    if source.find_weights("*.pt", "*.pth", "*.safetensors"):
        return []
    found = [
        name
        for name in source.find_weights("*.bin")
        if source.revision or source.head(name).startswith(LLM_C_MAGIC)
    ]
    steps = [name for name in found if re.fullmatch(r"model_\d{8}\.bin", name)]
    rounded = {name.replace(".bin", "_bf16.bin") for name in found}
    return steps[-1:] or [name for name in found if name not in rounded]


def _choose_checkpoint(
    source: ModelFiles,
) -> tuple[ModelFiles, ModelFiles | None]:
    """Weights at the top win. Next comes the Trainer's best checkpoint, or else its last."""
    if source.revision is None and _CHECKPOINT.match(f"{Path(source.root).name}/"):
        return source, ModelFiles.open(str(Path(source.root).parent))
    if source.lone_file or source.find(*WEIGHTS, *_OTHER_WEIGHTS):
        return source, None
    names = {match[1] for path in source.paths if (match := _CHECKPOINT.fullmatch(path))}
    usable = {
        n: source.inside(n) for n in names if source.inside(n).find(*WEIGHTS, *ADAPTER_WEIGHTS)
    }
    # Trainer writes its state last, so a checkpoint without that file may have been cut off.
    usable = {name: one for name, one in usable.items() if one.find(_STATE)} or usable
    if not usable:
        return source, None
    last = max(usable, key=lambda name: int(re.sub(r"\D", "", name) or 2**63))
    state = usable[last].json(_STATE) or source.json(_STATE)
    # The path comes from the machine that trained, and PureWindowsPath reads both kinds of slash.
    best = PureWindowsPath(str(state.get("best_model_checkpoint"))).name
    if best in usable:
        logger.info("Taking {}, which {} names as the best", usable[best], _STATE)
        return usable[best], source
    logger.info("Taking {}, the last checkpoint", usable[last])
    return usable[last], source


def _base_model(source: ModelFiles, settings: dict[str, Any]) -> ModelFiles:
    """As in transformers, a whole model beside the adapter counts in a folder, not on the Hub."""
    if source.revision is None and source.find("config.json") and source.find(*WEIGHTS):
        return replace(source, lone_file=None)
    name = settings.get("base_model_name_or_path")
    try:
        if not name:
            raise StartupError("none is named")
        base = ModelFiles.open(str(name), settings.get("revision"))
        if not base.find("config.json"):
            raise StartupError(f"{base} has no config.json")
    except StartupError as error:
        raise StartupError(
            f"The base model of the adapter {source} cannot be found. Set base_model_name_or_path "
            f"in its {ADAPTER_CONFIG} to a Hub id or a folder. The cause: {error}"
        ) from error
    return base


def _adapter(source: ModelFiles, run: ModelFiles | None, kind: ModelKind) -> Contents:
    settings = AdapterConfig(source.file(ADAPTER_CONFIG)).settings
    refusals.check_adapter_task(source, settings, kind)
    base = _base_model(source, settings)
    config = base.json("config.json")
    refusals.check_base(source, base, config, kind)
    file = source.find_weights(*ADAPTER_WEIGHTS)[-1]
    return Contents(kind, source, run, config | source.json("config.json"), "adapter", file, base)
