"""`check`: all that must hold before a repo is uploaded."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from endpoint_handlers.check import checks, requirement_checks
from endpoint_handlers.check.rehearsal import rehearsal
from endpoint_handlers.console import Failure, indented, say, warn
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import File
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.imports import Modules
from endpoint_handlers.project.processes import staging_folder
from endpoint_handlers.project.staging import Staged, bundles_base_models, stage_repo
from endpoint_handlers.project.weights import Weights, base_models, find_weights, tensor_files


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


def _smoke_files(folder: Folder) -> dict[str, Path]:
    smoke = find_weights(str(folder.weights("smoke")), folder.listed_files, cache_ok=True)
    for repo in base_models(folder, smoke).values():
        find_weights(repo, cache_ok=True)  # fails here, and not in the handler, if out of reach
    return {name: hub_client.download(file) for name, file in smoke.files.items()}


def _stand_in(folder: Folder, weights: Weights | None, *, optional: bool) -> dict[str, Path] | None:
    """The smoke weights' files, to spare a large download. None if they are out of reach."""
    named, note = folder.table("weights")["smoke"], folder.table("smoke").get("note", "")
    try:
        files = _smoke_files(folder)
    except Failure:
        if not (optional and weights):
            raise
        say(f"The smoke weights ({named}) are out of reach. {weights.source} answers the sample.")
        return None
    if weights and weights.source != folder.weights("smoke"):
        say(f"Only the config and file list of {weights.source} were checked.")
    say(f"The smoke weights ({named}) answer the sample. {note}".strip())
    return files


def rehearse(
    staged: Staged, weights: Weights | None, kept: Mapping[str, File], *, bundle: bool
) -> None:
    """`kept` are the weights' files that the repo has already, beside those that are staged."""
    folder, own = staged.folder, {**kept, **staged.weights}
    downloads = folder.table("weights").get("downloads", False) and not bundle
    needed = (*staged.weights, *tensor_files(own))
    here = bool(staged.weights) and all(isinstance(own[name], Path) for name in needed)
    stand_in = None
    # Base models run to gigabytes: they are fetched only for weights that the user has here.
    if not here or (downloads and weights and weights.on_hub):
        stand_in = _stand_in(folder, weights, optional=bool(own))
    if downloads:
        say("This handler downloads base models when it starts, so its first run here is online.")
    is_smoke = stand_in is not None or weights is None or weights.source == folder.weights("smoke")
    files = {**(stand_in or own), **staged.code}
    with rehearsal(files, shape_only=not is_smoke, downloads=downloads) as containers:
        for name, findings in containers.items():
            _require(folder, {name: findings})


def _default_weights(folder: Folder) -> Weights | None:
    default = folder.weights("default")
    try:
        return find_weights(default, folder.listed_files) if default else None
    except Failure as failure:
        warn(f"The default weights were not checked. {failure}")
        return None


def check_folder(folder: Folder, source: str | None, *, bundle: bool = False) -> None:
    with staging_folder() as scratch:
        staged, weights = stage_repo(folder, scratch, source, bundle=bundle, scratch=True)
        weights = weights or _default_weights(folder)
        inspect(staged, weights)
        rehearse(staged, weights, {}, bundle=bundles_base_models(folder, bundle))
    say(f"{folder.name} passed its check.")
