"""What a publish adds to the weights that a repo has: safetensors, and rescued settings."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path

from endpoint_handlers.console import Failure
from endpoint_handlers.hub.target import TargetRepo
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import File, place
from endpoint_handlers.project.folders import list_files
from endpoint_handlers.project.preparing import prepare_weights
from endpoint_handlers.project.staging import Staged, add_weights, convert_pickles
from endpoint_handlers.project.weights import (
    Weights,
    base_models,
    find_weights,
    matching,
    pickled_tensors,
    select,
)

_PICKLE_INDEX = "pytorch_model.bin.index.json"
# transformers and peft save these as plain tensors, which need no change of config.
_STATE_DICTS = ("pytorch_model*.bin", "adapter_model.bin")


@dataclass(frozen=True)
class ChosenWeights:
    """The weights that a repo will have."""

    staged: Staged  # with those of their files that are staged
    weights: Weights
    kept: dict[str, File]  # those that stay in the repo as they are


def is_model_code(name: str) -> bool:
    return name.endswith(".py") and name != "handler.py" and "/" not in name


def _place(files: dict[str, File], out: Path) -> Path:
    place({name: hub_client.download(file) for name, file in files.items()}, out, link_large=True)
    return out


def _is_pickled(repo: str) -> bool:
    try:
        return bool(pickled_tensors(find_weights(repo, cache_ok=True).files))
    except Failure:  # the endpoint's own token may see it
        return False


def _needs_hook(staged: Staged, target: TargetRepo, own: Weights, force: bool) -> bool:
    """The hook must run to keep settings from model code, or to convert a base model."""
    settings, present = staged.folder.table("stage"), target.head.files.keys()
    if "hook" not in settings or settings.get("replaces_copy"):
        return False
    if force and any(map(is_model_code, staged.code.keys() & present - target.ours.keys())):
        return True
    named = base_models(staged.folder, own).items()
    return any(f"{role}/config.json" not in present and _is_pickled(repo) for role, repo in named)


def _convert_state_dicts(staged: Staged, target: TargetRepo, pickles: list[str]) -> dict[str, File]:
    indexes = {posixpath.join(posixpath.dirname(name), _PICKLE_INDEX) for name in pickles}
    files = target.head.files
    out = _place({n: files[n] for n in {*pickles, *indexes} & files.keys()}, staged.path / ".safe")
    for parent in sorted({posixpath.dirname(name) for name in pickles}):
        names = [posixpath.basename(n) for n in pickles if posixpath.dirname(n) == parent]
        convert_pickles(staged, out / parent, names, target.head.repo)
    return dict(list_files(out))


def _convert_checkpoint(staged: Staged, target: TargetRepo) -> dict[str, File]:
    """A trainer's own format, which is staged as if it had been given."""
    folder = staged.folder
    files = target.own_weights(folder, without=target.conversions).files
    if "meta.pkl" in files and "characters.json" in target.ours:  # which was made from it
        files.pop("characters.json", None)
    source = find_weights(str(_place(files, staged.path / ".kept")), folder.listed_files)
    made = add_weights(staged, prepare_weights(folder, staged.path, source), scratch=True).weights
    return {name: file for name, file in made.items() if name == "config.json" or name not in files}


def _convert(staged: Staged, target: TargetRepo, pickles: list[str]) -> dict[str, File]:
    if all(matching([posixpath.basename(name)], _STATE_DICTS) for name in pickles):
        try:
            return _convert_state_dicts(staged, target, pickles)
        except Failure:  # a trainer's checkpoint may have such a name, and a hook can read that
            if not staged.folder.table("stage").get("replaces_copy"):
                raise
    return _convert_checkpoint(staged, target)


def keep_weights(staged: Staged, target: TargetRepo, *, force: bool) -> ChosenWeights:
    """The owner's pickles stay beside their conversions, which handlers prefer."""
    folder, present, ours = staged.folder, target.head.files, target.ours
    own = target.own_weights(folder)
    added: dict[str, File] = {}
    superseded: set[str] = set()
    if _needs_hook(staged, target, own, force):
        made = add_weights(staged, own, scratch=True, keep_format=True).weights
        added |= {name: file for name, file in made.items() if name not in own.files}
    if target.needs_conversion(folder):
        pickles = list(target.pickles(folder))
        added |= _convert(staged, target, pickles)
        indexes = (posixpath.join(posixpath.dirname(name), _PICKLE_INDEX) for name in pickles)
        superseded = {*pickles, *indexes, *target.conversions}
    bundled = matching(present, [f"{role}/*" for role in folder.base_models])
    names = {*own.files, *bundled, *(ours.keys() & target.earlier.weight_files)}
    kept: dict[str, File] = {name: present[name] for name in names - superseded - added.keys()}
    after = kept | added
    files = {name: after[name] for name in select(after, folder.listed_files)}
    return ChosenWeights(replace(staged, weights=added), replace(own, files=files), kept)
