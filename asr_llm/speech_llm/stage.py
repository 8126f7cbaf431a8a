"""The staging hook: pin the base models' revisions, and copy in those to be bundled."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from huggingface_hub import hf_hub_download

from shared.checkpoints.conversion import convert_pickles
from shared.checkpoints.source import ModelFiles
from shared.checkpoints.tensors import weight_files
from shared.errors import StartupError
from speech_llm.checkpoint import ASRCheckpoint

_SMALL_FILES = (
    *("config.json", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "*.index.json", "LICENSE*", "NOTICE*"),
)


def _current_revision(name: str) -> str:
    try:
        return Path(hf_hub_download(name, "config.json")).parent.name
    except Exception as error:
        raise StartupError(f"The base model {name} cannot be found: {error}") from error


def _is_pickled(name: str, revision: str) -> bool:
    source = ModelFiles.open(name, revision)
    return bool(source.find("pytorch_model.bin*")) and not source.find("model.safetensors*")


def _copy_model(source: Path, out: Path) -> None:
    out.mkdir(exist_ok=True)
    small_files = [file for pattern in _SMALL_FILES for file in source.glob(pattern)]
    tensors = weight_files(source)
    for file in (*tensors, *small_files):
        shutil.copyfile(file, out / file.name)
    if pickled := [file.name for file in tensors if file.suffix != ".safetensors"]:
        convert_pickles(out, pickled)


def stage(source: str, out: Path, *, bundle: bool) -> None:
    """Weights that were staged before keep the revisions that were pinned then."""
    checkpoint = ASRCheckpoint(source, out)
    pinned, names = checkpoint.record.revisions, checkpoint.base_ids
    bundled = {role for role in names if Path(source, role, "config.json").exists()}
    revisions = {
        name: pinned.get(name) or _current_revision(name)
        for role, name in names.items()
        if name in pinned or not (os.path.exists(name) or role in bundled)
    }
    checkpoint.record = replace(checkpoint.record, revisions=revisions)
    checkpoint.record.write(out)
    for role, name in names.items():
        # An endpoint could not fetch a local folder, and an old torch would refuse a pickle.
        if bundle or name not in revisions or _is_pickled(name, revisions[name]):
            base = Path(source, role) if role in bundled else checkpoint.base_model(role)
            _copy_model(base, out / role)


if __name__ == "__main__":
    try:
        stage(sys.argv[1], Path(sys.argv[2]), bundle="--bundle" in sys.argv[3:])
    except (OSError, StartupError) as error:
        sys.exit(" ".join(str(error).split()))
