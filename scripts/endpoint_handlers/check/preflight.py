"""`check`: all that must hold before a repo is uploaded."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from endpoint_handlers.check import checks, requirement_checks
from endpoint_handlers.check.rehearsal import CONTAINERS, rehearsal
from endpoint_handlers.console import Failure, indented, say, warn
from endpoint_handlers.project.card import Card
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.imports import Modules
from endpoint_handlers.project.preparing import prepare_weights
from endpoint_handlers.project.record import Record
from endpoint_handlers.project.staging import (
    Staged,
    add_weights,
    bundles_base_models,
    stage_code,
    write_card,
)
from endpoint_handlers.project.weights import Weights, find_weights


def _require(folder: Folder, results: dict[str, Iterable[str]]) -> None:
    failed = []
    for name, result in results.items():
        findings = list(result)
        say(f"  {'FAILED' if findings else 'ok':<7}{name}")
        for finding in findings:
            say(indented(f"       {line}" for line in finding.splitlines()))
        failed += [name] * bool(findings)
    if failed:
        raise Failure(f"{folder.name} failed its check: {', '.join(failed)}. Nothing was uploaded.")


def inspect(staged: Staged, weights: Weights | None) -> None:
    say(f"Checking {staged.folder.name}")
    try:
        modules = Modules(staged.code)
    except SyntaxError as error:
        finding = f"{error.filename}, line {error.lineno}: {error.msg}. Write it for Python 3.11."
        return _require(staged.folder, {"syntax": [finding]})
    results: dict[str, Iterable[str]] = {
        name: check(staged, modules) for name, check in checks.FILE_CHECKS.items()
    }
    # A lone checkpoint file has no config to read: the hook that converted it was its check.
    if weights and not Path(weights.location).is_file():
        results["weights"] = checks.weights_fit(staged.folder, weights)
    _require(staged.folder, results)
    if unbounded := requirement_checks.unbounded(staged):
        warn(
            f"{requirement_checks.NAME} has no upper bound for {', '.join(unbounded)}. An endpoint "
            "installs it at each start, so a new major version could stop it. Add one, such as <2."
        )


def rehearse(staged: Staged, weights: Weights | None, *, bundle: bool) -> None:
    folder, files = staged.folder, staged.files
    smoke = str(folder.weights("smoke"))
    downloads = folder.table("weights").get("downloads", False) and not bundle
    here = bool(staged.weights) and all(isinstance(file, Path) for file in files.values())
    # Base models run to gigabytes: they are fetched only for weights that the user has here.
    real = here and not (downloads and weights and weights.on_hub)
    if not real:
        if weights and weights.source != smoke:
            say(f"Only the config and file list of {weights.source} were checked.")
        named, note = folder.table("weights")["smoke"], folder.table("smoke").get("note", "")
        say(f"The smoke weights ({named}) answer the sample. {note}".strip())
        files = {**find_weights(smoke, cache_ok=True).files, **staged.code}
    if downloads:
        say("This handler downloads base models when it starts, so its first run here is online.")
    shape_only = real and weights is not None and weights.source != smoke
    with rehearsal(files, shape_only=shape_only, downloads=downloads) as setting:
        for name, container in CONTAINERS.items():
            _require(folder, {name: setting.run(container)})


def _default_weights(folder: Folder) -> Weights | None:
    default = folder.weights("default")
    try:
        return find_weights(default) if default else None
    except Failure as failure:
        warn(f"The default weights were not checked. {failure}")
        return None


def check_folder(folder: Folder, source: str | None, *, bundle: bool = False) -> None:
    base_models = bundles_base_models(folder, bundle)
    if base_models and not source:
        raise Failure("--bundle needs --weights.")
    weights = find_weights(source, cache_ok=True) if source else _default_weights(folder)
    with tempfile.TemporaryDirectory() as scratch:
        staged = stage_code(folder, Path(scratch), bundle=bundle)
        if source and weights:
            weights = prepare_weights(folder, staged.path, weights)
            staged = add_weights(staged, weights, bundle=base_models, scratch=True)
        write_card(staged, weights.credit if weights else None, Card.parse(b""), Record())
        inspect(staged, weights)
        rehearse(staged, weights, bundle=base_models)
    say(f"{folder.name} passed its check.")
