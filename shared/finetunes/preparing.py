"""Give an endpoint a folder that it can load, whatever training left.

`python -m shared.finetunes.preparing KIND SOURCE OUT [REVISION]` does the same for staging.
"""

import atexit
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from loguru import logger

from shared.checkpoints import mms, whisper_models
from shared.checkpoints.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shared.checkpoints.contents import Contents, identify
from shared.checkpoints.feature_settings import FEATURE_FILES
from shared.checkpoints.json_files import write_json
from shared.checkpoints.locating import WEIGHTS, locate
from shared.checkpoints.refusals import FRAME_MODELS, ModelKind
from shared.checkpoints.source import ModelFiles
from shared.checkpoints.tokenizer_search import TOKENIZER_FILES, find_tokenizer
from shared.errors import StartupError
from shared.scratch import scratch_folder

if TYPE_CHECKING:
    from shared.checkpoints.tensors import Converted

_GENERATION = "generation_config.json"
# tiny-audio keeps its instruction in asr_modeling.py, which is read as text.
_SETTINGS = (*FEATURE_FILES, _GENERATION, "asr_modeling.py", "LICENSE*", "NOTICE*")
_SAVED = ("*.json", "*.jinja", "*.safetensors", "*.onnx", "*.onnx_data")
_PICKLES = ("*.bin", "*.pt", "*.pth")


def loadable(name: str, kind: ModelKind, revision: str | None = None) -> Path:
    """The path itself, or its download, if it loads as it is. Otherwise a temporary folder."""
    with contextlib.ExitStack() as cleanup:
        out = cleanup.enter_context(scratch_folder("weights-"))
        try:
            prepared = prepare(identify(name, kind, revision), out)
        except OSError as error:
            raise StartupError(f"{name} cannot be prepared in {out}: {error}") from error
        if prepared:
            # Kept until the process ends: an engine may read it again, to time words or to score.
            atexit.register(cleanup.pop_all().close)
    return prepared or locate(name, revision)


def prepare(contents: Contents, out: Path) -> Path | None:
    """Fill the empty folder `out`, and give the path to load. None means the source itself."""
    source, kind, config = contents.source, contents.kind, contents.config
    converted = None
    if contents.format != "saved":
        converted = _convert(contents)
        config = converted.config
    elif not source.find_weights("*.safetensors", "*.onnx", *_PICKLES) or (
        kind != "gpt" and not config
    ):
        return None  # the endpoint's loader says what is missing
    tokenizer = find_tokenizer(contents, config)
    is_whisper = kind == "whisper" and config.get("model_type") not in FRAME_MODELS
    lacks_features = is_whisper and not source.find(*FEATURE_FILES)
    needs_links = tokenizer not in (None, source) or (kind != "gpt" and source.lone_file)
    if not (converted or source.prefix or needs_links or lacks_features):
        return None

    if tokenizer:
        _link(tokenizer, tokenizer.find(*TOKENIZER_FILES), out)
    # A lone .pt file's neighbours may belong to any other model.
    own = [] if contents.format in ("openai", "llm.c") else [source]
    for holder in filter(None, (*own, contents.run, contents.base)):
        _link(holder, holder.find(*_SETTINGS), out)
    if converted:
        from shared.checkpoints.writing import in_shards, save_model

        save_model(in_shards(converted.tensors), out)
        _write(out / "config.json", config)
        if contents.format == "mms":
            language = {"target_lang": mms.language_of(contents.file)}
            _write(out / mms.TOKENIZER_CONFIG, source.json(mms.TOKENIZER_CONFIG) | language)
        if converted.generation_config:
            inherited = tokenizer.json(_GENERATION) if tokenizer else {}
            _write(out / _GENERATION, inherited | converted.generation_config)
    else:
        _link(source, _saved_files(source, kind), out)
    if is_whisper and not any((out / name).exists() for name in FEATURE_FILES):
        _write(out / FEATURE_FILES[0], whisper_models.feature_settings(config))
    return out / source.lone_file if kind == "gpt" and source.lone_file and not converted else out


def _convert(contents: Contents) -> "Converted":
    from shared.checkpoints import adapters, llm_c, openai_whisper  # only these formats need torch

    if contents.format == "adapter":
        return adapters.read_adapter(contents)
    if contents.format == "mms":
        return mms.read_mms(contents.source, contents.file, contents.config)
    read = openai_whisper.read_openai_whisper if contents.format == "openai" else llm_c.read_llm_c
    return read(contents.source.file(contents.file))


def _saved_files(source: ModelFiles, kind: ModelKind) -> list[str]:
    """The files to link from `source`, less the tokenizer's, which may come from elsewhere."""
    whole = source.find_weights(WEIGHTS[0])
    names = [*source.find(*_SAVED), *([] if whole else source.find_weights(*_PICKLES))]
    names += [source.lone_file] if source.lone_file else []
    # The user named the whole weights, and an adapter left beside them would be merged later.
    adapter = () if kind == "asr_llm" else (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
    return sorted({*names} - {*source.find(*TOKENIZER_FILES, *adapter)})


def _link(source: ModelFiles, names: list[str], out: Path) -> None:
    """A name that is already linked keeps its link."""
    for name in names:
        if not (out / name).is_symlink():
            (out / name).symlink_to(source.file(name))


def _write(file: Path, content: dict[str, Any]) -> None:
    file.unlink(missing_ok=True)  # it may be a link to one of the user's files
    write_json(file, {name: value for name, value in content.items() if name != "_name_or_path"})


def _main(kind: Any, name: str, out: Path, revision: str | None = None) -> None:
    """Leaves a report beside `out`, with the path to stage and the base model that was merged."""
    if kind not in get_args(ModelKind):
        raise StartupError(f"[weights] kind must be one of {', '.join(get_args(ModelKind))}")
    contents = identify(name, kind, revision)
    prepared, base = prepare(contents, out), contents.base
    report = {
        "path": prepared and str(prepared),
        "base": {"repo": base.root, "revision": base.revision} if base and base.revision else None,
    }
    _write(out.with_suffix(".json"), report)


if __name__ == "__main__":
    logger.configure(handlers=[{"sink": sys.stderr, "level": "INFO", "format": "{message}"}])
    try:
        _main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])
    except (OSError, StartupError) as error:
        sys.exit(" ".join(str(error).split()))
