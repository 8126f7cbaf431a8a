"""Checks that only read the staged files. Each yields its findings, with how to fix them."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from endpoint_handlers.check import containers, requirement_checks
from endpoint_handlers.project import card, hub_client, scaffold, speaker_models
from endpoint_handlers.project.card import Card
from endpoint_handlers.project.files import LARGE, size_of
from endpoint_handlers.project.folders import MANIFEST, Folder
from endpoint_handlers.project.imports import Modules
from endpoint_handlers.project.server_container import START_SCRIPT
from endpoint_handlers.project.staging import Staged
from endpoint_handlers.project.weights import Weights, matching, named_by, tensor_files, weight_like

_ESSENTIAL = ("handler.py", requirement_checks.NAME, card.NAME)
_EXPECTED = (
    *("*.py", card.NAME, MANIFEST, "requirements*.txt", "Dockerfile", "LICENSE*"),
    *(START_SCRIPT, "samples/*", "smoke/*", "shared/*"),
)
_LEFTOVERS = ("*~", "*.bak", "*.orig", "*.rej", "*.log", "*.tmp", "*.pyc", "*.ipynb", "*.env")
_SECRETS = {
    "a Hugging Face token": rb"\b(?:hf|api_org)_[A-Za-z0-9]{30,}",
    "a GitHub token": rb"\b(?:gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40,})",
    "an AWS key": rb"\bAKIA[0-9A-Z]{16}\b",
    "an API key": rb"\bsk-(?:[a-z]+-)?[A-Za-z0-9_]{32,}",
    "a private key": rb"-----BEGIN [A-Z ]*PRIVATE KEY-----",
}
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:|#)(?:\./)?([^)#\s]+)")


def stray_files(staged: Staged, modules: Modules) -> Iterator[str]:
    audio = staged.folder.table("smoke").get("audio")
    for name in filter(None, (*_ESSENTIAL, audio)):
        if name not in staged.code:
            yield f"{name} is missing. Add it to the folder."
    included = matching(staged.code, staged.folder.manifest.get("include", []))
    included += speaker_models.among(staged.code)
    for name, file in staged.code.items():
        if "/" not in name and weight_like([name]):
            yield f"{name} holds weights. Move it out of the folder, and pass it with --weights."
        elif name not in included and (
            not matching([name], _EXPECTED) or matching([name], _LEFTOVERS) or size_of(file) > LARGE
        ):
            yield f"{name} looks stray. Remove it, or name it under `include` in {MANIFEST}."


def secrets(staged: Staged, modules: Modules) -> Iterator[str]:
    patterns = dict(_SECRETS)
    if (token := get_token()) and len(token) >= 16:
        patterns["your token"] = re.escape(token.encode())
    for name, file in staged.files.items():
        if isinstance(file, Path) and size_of(file) <= LARGE:
            content = file.read_bytes()
            kind = next((kind for kind, rule in patterns.items() if re.search(rule, content)), None)
            if kind:
                yield f"{name} holds {kind}. Remove it, and revoke it."


def local_imports(staged: Staged, modules: Modules) -> Iterator[str]:
    for found in modules.reached_from("handler.py"):
        # Shared code may offer a feature that this folder never calls.
        on_demand = found.lazy and found.file.startswith("shared/")
        if found.module.startswith("."):
            yield f"{found.file} has a relative import, which containers break. Make it absolute."
        elif found.package == "shared" and not modules.file_of(found.module) and not on_demand:
            yield (
                f"{found.file} imports {found.module}, which is not vendored. "
                f"Add it to `shared` in {MANIFEST}."
            )


def module_names(staged: Staged, modules: Modules) -> Iterator[str]:
    installed = {*requirement_checks.installed_modules(), *containers.MODULES}
    for name in sorted(modules.top_level & {*installed, *sys.stdlib_module_names}):
        if modules.file_of(name):
            yield f"{modules.file_of(name)} would hide the installed module {name}. Rename it."
    for name in matching(staged.code, containers.SKIPPED):
        pattern = next(p for p in containers.SKIPPED if matching([name], [p]))
        yield f"The container does not download {name}, as it matches {pattern}. Rename it."


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def model_card(staged: Staged, modules: Modules) -> Iterator[str]:
    if card.NAME not in staged.code:
        return
    ours = Card.parse((staged.folder.path / card.NAME).read_bytes())
    if not ours.metadata:
        yield f"{card.NAME} has no front matter. Start it with `---`, a `license:` line and `---`."
    if not ours.text.strip():
        yield f"{card.NAME} has no text. Say how to deploy the endpoint, and how to call it."
    is_toy = scaffold.TOY_TYPE in staged.folder.table("weights").get("model_types", ())
    if scaffold.TOY_DESCRIPTION in ours.text and not is_toy:
        yield f"{card.NAME} still describes the toy that `new` made. Describe your model."
    for name in ("license", "library_name", "pipeline_tag"):
        value = ours.metadata.get(name, "none")
        if not (isinstance(value, str) and re.fullmatch(r"[a-z0-9._-]+", value)):
            yield f"`{name}: {value}` in {card.NAME} must be one of the Hub's lower-case ids."
    for name in ("tags", "language"):
        if not (isinstance(value := ours.metadata.get(name, []), str) or _is_names(value)):
            yield f"`{name}` in {card.NAME} must be a list of names. Quote any, such as 'no'."
    for target in _RELATIVE_LINK.findall(_CODE.sub("", ours.text)):
        if not matching(staged.files, [target, f"{target.rstrip('/')}/*"]):
            yield f"{card.NAME} links to {target}, which is not in the repo. Use a full address."


FILE_CHECKS: dict[str, Callable[[Staged, Modules], Iterator[str]]] = {
    "files": stray_files,
    "secrets": secrets,
    "imports": local_imports,
    "requirements": requirement_checks.match_imports,
    "container packages": requirement_checks.leave_container_alone,
    "module names": module_names,
    "card": model_card,
}


def _config_findings(rules: dict[str, Any], config: dict[str, Any]) -> Iterator[str]:
    for rule, key in (("model_types", "model_type"), ("architectures", "architectures")):
        value = config.get(key)
        values = value if isinstance(value, list) else [value]
        if rule in rules and value and not matching(map(str, values), rules[rule]):
            wanted = " or ".join(rules[rule])
            yield f"config.json has {key} {value}, and this handler needs {wanted}."


def _index_findings(weights: Weights, index: dict[str, Any]) -> Iterator[str]:
    for shard in sorted(set(index.get("weight_map", {}).values()) - weights.files.keys()):
        yield f"{shard} is in the index, but missing."


def _weight_findings(folder: Folder, weights: Weights) -> Iterator[str]:
    rules, tensors = folder.table("weights"), tensor_files(weights.files)
    if not tensors:
        yield "No model.safetensors or pytorch_model.bin is at the top level."
    elif matching(tensors, ["*-of-*"]) and not matching(tensors, ["*.index.json"]):
        yield "The shards' index is missing."
    for choices in folder.required_files:
        if not named_by(weights.files, choices):
            yield f"{' or '.join(choices)} is missing."
    for name in matching(weights.files, ["config.json", "*.index.json"]):
        try:
            content = dict(json.loads(hub_client.read(weights.files[name])))
        except (ValueError, TypeError) as error:
            yield f"{name} is not a JSON object ({error})."
            continue
        yield from _config_findings(rules, content) if name == "config.json" else ()
        yield from _index_findings(weights, content)


def weights_fit(folder: Folder, weights: Weights) -> Iterator[str]:
    """What can be told from the config and the list of files."""
    for finding in _weight_findings(folder, weights):
        yield f"{weights.source}: {finding} Put that right, or choose others with --weights."
