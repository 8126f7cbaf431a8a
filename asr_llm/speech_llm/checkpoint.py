"""A tiny-audio repo: its config and tensors, and where its two base models are."""

import ast
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from huggingface_hub import hf_hub_download
from huggingface_hub.utils import EntryNotFoundError
from loguru import logger

from shared.checkpoints.json_files import read_json, write_json
from shared.checkpoints.locating import locate
from shared.checkpoints.tensors import Tensors
from shared.errors import StartupError
from shared.finetunes.preparing import loadable
from speech_llm.config import AUDIO, ASRConfig, check_model_type
from speech_llm.projector import identify_layout

# Also the names of the sub-folders that hold bundled copies.
Role = Literal["encoder", "language_model"]

_RECORD = "endpoint_config.json"
_SOURCE_FILE = "asr_modeling.py"


@dataclass(frozen=True)
class StagingRecord:
    """endpoint_config.json: what staging found out that the weights do not say."""

    format: int = 1
    revisions: dict[str, str] = field(default_factory=dict)  # by Hub id
    user_prompt: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "StagingRecord":
        file = folder / _RECORD
        if not file.exists():
            return cls()
        stored = read_json(file)
        if stored.get("format") != cls.format:
            raise StartupError(f"{file} has format {stored.get('format')}, but this code reads 1")
        return cls(cls.format, stored.get("revisions") or {}, stored.get("user_prompt"))

    def write(self, folder: Path) -> None:
        write_json(folder / _RECORD, asdict(self))


class ASRCheckpoint:
    """`source` is a folder or a Hub id. Staging also gives `folder`, its copy of the weights."""

    def __init__(self, source: str, folder: Path | None = None) -> None:
        self.folder = folder or loadable(os.fspath(source), "asr_llm")
        check_model_type(self.folder)
        self.tensors = Tensors.open(self.folder)
        self.record = StagingRecord.read(self.folder)
        self.config = config = ASRConfig.read(self.folder, identify_layout(self.tensors))
        if config.layout == "mlp" and "projector.norm_2.weight" not in self.tensors:
            # A Trainer's checkpoint may be a sub-folder of `source`, with its own code.
            has_code = folder is None and (self.folder / _SOURCE_FILE).exists()
            holder = str(self.folder) if has_code else source
            prompt = self.record.user_prompt or _trained_prompt(holder)
            self.record = replace(self.record, user_prompt=prompt)
            self.config = replace(config, user_prompt=prompt)
        self.base_ids: dict[Role, str] = {
            "encoder": config.audio_model_id,
            "language_model": config.text_model_id,
        }

    def base_model(self, role: Role) -> Path:
        if (self.folder / role / "config.json").exists():
            return self.folder / role
        name = self.base_ids[role]
        try:
            return locate(name, self.record.revisions.get(name))
        except StartupError as error:
            raise StartupError(f"The {role.replace('_', ' ')} cannot be found: {error}") from error


def _trained_prompt(source: str) -> str:
    """The early mlp layout's instruction changed over time, and only the repo's code has it."""
    instruction = _string_constant(_source_code(source), "TRANSCRIBE_PROMPT")
    if instruction is None:
        logger.warning(
            "No {} with TRANSCRIBE_PROMPT came with these weights, so no instruction is given, "
            "as most checkpoints without norm_2 were trained",
            _SOURCE_FILE,
        )
    if not instruction:
        return AUDIO
    return f"{instruction}{AUDIO}" if instruction.endswith(" ") else f"{AUDIO} {instruction}"


def _source_code(source: str) -> bytes:
    try:
        if os.path.exists(source or "."):
            return (Path(source) / _SOURCE_FILE).read_bytes()
        return Path(hf_hub_download(source, _SOURCE_FILE)).read_bytes()
    except (FileNotFoundError, EntryNotFoundError):
        return b""


def _string_constant(code: bytes, name: str) -> str | None:
    """Parses the code, and never runs it."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError) as error:
        raise StartupError(f"The weights' {_SOURCE_FILE} cannot be parsed: {error}") from error
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(target)], ast.Constant(str(text))) if target == name:
                return text
    return None
