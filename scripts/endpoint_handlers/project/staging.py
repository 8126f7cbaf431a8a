"""Write a model folder as a repo that needs nothing from the checkout."""

import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from endpoint_handlers.console import Failure, say
from endpoint_handlers.project import card, hub_client, record, speaker_models
from endpoint_handlers.project.card import Card, Credit
from endpoint_handlers.project.card_sections import with_sections
from endpoint_handlers.project.files import Digest, File, HubFile, digests, place
from endpoint_handlers.project.folders import MANIFEST, Folder, list_files, source_commit
from endpoint_handlers.project.imports import SERVER, Modules
from endpoint_handlers.project.preparing import prepare_weights
from endpoint_handlers.project.processes import run_staged, staging_folder
from endpoint_handlers.project.record import PublishRecord
from endpoint_handlers.project.server_container import START_SCRIPT
from endpoint_handlers.project.weights import LICENCES, Weights, find_weights, pickled_tensors

# The server's files that belong at the top of a repo, and their names there.
_AT_TOP = {"requirements.txt": "requirements-server.txt", START_SCRIPT: START_SCRIPT}
# Names that `shared` in an endpoint.toml may hold, and that are not the paths of their code.
_ALIASES = {"shared/whisper": "shared/speech/whisper"}
_KERNEL_BUILDER = "shared.kernels.native.build"
_CONVERTER = "shared.checkpoints.conversion"


@dataclass(frozen=True)
class Staged:
    folder: Folder
    path: Path
    code: dict[str, Path]  # the folder's own files, and the vendored ones
    source_commit: str | None
    folder_commit: str | None
    weights: dict[str, File] = field(default_factory=dict)  # large ones may stay on the Hub
    on_hub: dict[str, HubFile] = field(default_factory=dict)  # those that the Hub has already

    @property
    def files(self) -> dict[str, File]:
        return {**self.code, **self.weights}

    @property
    def uploads(self) -> dict[str, File]:
        """The same bytes, taken from the Hub where they can be."""
        return {**self.files, **self.on_hub}


def _with_imports(wanted: set[str], available: dict[str, Path]) -> set[str]:
    """These files of shared/, and the others that they import, with their packages' data."""
    modules = Modules(available)
    found = set(wanted)
    for start in wanted:
        # The server imports the speech package only for a handler that has it already.
        found.update(modules.files_reached_from(start))
    packages = {name.rpartition("/")[0] for name in found}
    data = (name for name in available if not name.endswith(".py"))
    return found | {name for name in data if name.rpartition("/")[0] in packages}


def _vendored(folder: Folder) -> dict[str, Path]:
    available = {
        f"shared/{name}": file for name, file in list_files(folder.root / "shared").items()
    }
    wanted = {name for name in available if name.count("/") == 1 or name.startswith(SERVER)}
    wanted.add(_CONVERTER.replace(".", "/") + ".py")  # staging runs it from the staged repo
    for part in folder.manifest.get("shared", []):
        path = f"shared/{part}".rstrip("/")
        path = _ALIASES.get(path, path)
        found = {n for n in available if n in (path, f"{path}.py") or n.startswith(f"{path}/")}
        if not found:
            raise Failure(f"{folder.name}/{MANIFEST} names {path}, which does not exist.")
        parents = (parent for name in found for parent in Path(name).parents)
        wanted |= found | ({f"{p.as_posix()}/__init__.py" for p in parents} & {*available})
    files = {name: available[name] for name in sorted(_with_imports(wanted, available))}
    for name, at_top in _AT_TOP.items():
        if file := files.pop(SERVER + name, None):
            files[at_top] = file
    if (folder.path / START_SCRIPT).exists():  # a folder may bring its own
        files.pop(START_SCRIPT, None)
    return files | {"shared/LICENSE": folder.root / "LICENSE"}


def _refuse_clashes(folder: Folder, own: set[str], others: set[str], whose: str) -> None:
    if clashes := sorted(own & others):
        raise Failure(
            f"{folder.name} has files that would be replaced by {whose}: {', '.join(clashes)}. "
            "Move them out of the folder."
        )


def bundles_base_models(folder: Folder, bundle: bool) -> bool:
    """Whether --bundle asks for more than the speaker models."""
    return bundle and not speaker_models.are_all_to_bundle(folder, _vendored(folder))


def stage_code(folder: Folder, out: Path, *, bundle: bool = False) -> Staged:
    # Read first, since `out` may be in the checkout, where its files would count as changes.
    project_commit, folder_commit = source_commit(folder.root), source_commit(folder.path)
    say(f"Model folder: {folder.path} (commit {folder_commit or 'unknown'})")
    say(f"Shared code: {folder.root / 'shared'} (commit {project_commit or 'unknown'})")
    own, vendored = list_files(folder.path), _vendored(folder)
    _refuse_clashes(folder, {*own}, {*vendored, record.NAME}, "vendored ones")
    place(own | vendored, out)
    if _KERNEL_BUILDER.replace(".", "/") + ".py" in vendored:
        run_staged(out, ["-m", _KERNEL_BUILDER], "The CPU kernels could not be compiled")
    if bundle:
        speaker_models.bundle(folder, out)
    return Staged(folder, out, list_files(out), project_commit, folder_commit)


def _run_hook(staged: Staged, source: str, bundle: bool) -> None:
    hook = staged.folder.table("stage")["hook"].replace(".", "/") + ".py"
    say(f"Preparing the weights with {hook}")
    arguments = [str(staged.path / hook), source, str(staged.path), *["--bundle"] * bundle]
    run_staged(staged.path, arguments, f"{hook} could not prepare {source}")


def convert_pickles(staged: Staged, holder: Path, pickles: list[str], source: str) -> None:
    say(f"Converting {', '.join(pickles)} to safetensors")
    arguments = ["-m", _CONVERTER, str(holder), *pickles]
    run_staged(staged.path, arguments, f"The weights of {source} could not be converted")


def add_weights(
    staged: Staged,
    weights: Weights,
    *,
    bundle: bool = False,
    scratch: bool = False,
    keep_format: bool = False,
) -> Staged:
    """In a `scratch` copy, which is only uploaded, large files stay where they are if they can."""
    settings = staged.folder.table("stage")
    hook, converts = "hook" in settings, settings.get("replaces_copy", False)
    if bundle and not hook:
        raise Failure(f"{staged.folder.name} has no base models to bundle. Drop --bundle.")
    if Path(weights.location).is_file() and not converts:
        raise Failure(f"{staged.folder.name} needs the weights' folder, with their config in it.")
    as_it_is = converts or keep_format or not staged.folder.converts_pickles
    pickles = [] if as_it_is else pickled_tensors(weights.files)
    stay = scratch and weights.on_hub and not (bundle or pickles)
    if stay and converts and not (pickled_tensors(weights.files) or "meta.pkl" in weights.files):
        hook = converts = False  # the handler reads what the hook reads, so copying is enough
    stay = stay and not (converts or (hook and settings.get("reads_weights", True)))

    extras = weights.extras(staged.folder.listed_files)
    taken = {
        name: file
        for name, file in weights.files.items()
        if (name not in staged.code if name in LICENCES else name in extras or not converts)
    }
    _refuse_clashes(staged.folder, {*staged.code}, {*taken}, "the weights")
    large = {n: file for n, file in taken.items() if isinstance(file, HubFile) and file.is_large}
    remote = large if stay else {}
    with tempfile.TemporaryDirectory() as passing:
        cache = Path(passing) if stay else None
        local = {
            n: hub_client.download(file, cache) for n, file in taken.items() if n not in remote
        }
        # A hook may rewrite a file, so it never gets a link to the user's own.
        place(local, staged.path, link_large=scratch and not (hook or stay))
    if pickles:
        convert_pickles(staged, staged.path, pickles, weights.source)
    if hook:
        _run_hook(staged, weights.location, bundle)
    written = {n: file for n, file in list_files(staged.path).items() if n not in staged.code}
    files: dict[str, File] = {**remote, **written}
    large = {name: file for name, file in large.items() if name in files}
    now = digests({name: files[name] for name in large}) if hook else digests(large)
    unchanged = {name: file for name, file in large.items() if file.digest.matches(now.get(name))}
    return replace(staged, weights=files, on_hub=unchanged)


def write_card(
    staged: Staged, credit: Credit | None, existing: Card, earlier: PublishRecord
) -> PublishRecord:
    """Finish the card, and give the record of all that is now staged."""
    file = staged.path / card.NAME
    try:
        ours = Card.parse(file.read_bytes() if file.exists() else b"")
    except ValueError as error:
        raise Failure(f"{staged.folder.name}/{card.NAME} is not a valid card: {error}") from error
    ours = replace(ours, text=with_sections(ours.text, staged.folder))
    composed, added = card.compose(ours, credit, existing, earlier.card_fields)
    if file.exists():  # `check` reports one that is missing
        file.write_bytes(composed.encode())
    return PublishRecord(
        model=staged.folder.name,
        source_commit=staged.source_commit,
        folder_commit=staged.folder_commit,
        files=digests(staged.uploads),
        weights=credit,
        weight_files=sorted(staged.weights),
        card_fields=added,
        card_section=composed.section_hash,
    )


def stage_repo(
    folder: Folder, out: Path, source: str | None, *, bundle: bool, scratch: bool = False
) -> tuple[Staged, Weights | None]:
    """The code, the weights at `source`, the card and the record, as for a new repo."""
    base_models = bundles_base_models(folder, bundle)
    if base_models and not source:
        raise Failure("--bundle needs --weights.")
    weights = find_weights(source, folder.listed_files, cache_ok=True) if source else None
    staged = stage_code(folder, out, bundle=bundle)
    if weights:
        weights = prepare_weights(folder, out, weights)
        staged = add_weights(staged, weights, bundle=base_models, scratch=scratch)
    written = write_card(
        staged, weights.credit if weights else None, Card.parse(b""), PublishRecord()
    )
    (out / record.NAME).write_bytes(written.encode())
    return staged, weights


def _earlier_stage(out: Path) -> list[Path]:
    """The files to clear out, provided that each is as an earlier `stage` left it."""
    present = list_files(out)
    stored = present.pop(record.NAME, None)
    earlier = PublishRecord.parse(stored.read_bytes() if stored else None, str(out))
    for name, file in present.items():
        if name not in earlier.files or not Digest.of(file).matches(earlier.files[name]):
            raise Failure(
                f"{out} holds {name}, which `stage` did not write. Choose an empty folder."
            )
    return list(present.values())


def stage(folder: Folder, out: Path, source: str | None = None, *, bundle: bool = False) -> None:
    """Fill `out`, which is left as it was if anything fails."""
    out = out.expanduser().resolve()
    if out.is_relative_to(folder.path) or out.is_relative_to(folder.root / "shared"):
        raise Failure(f"{out} is inside the folders being staged. Choose another.")
    if out.is_file():
        raise Failure(f"{out} is a file. Choose an empty folder.")
    stale = _earlier_stage(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with staging_folder(out.parent) as scratch:
        stage_repo(folder, scratch, source, bundle=bundle)
        for file in stale:
            file.unlink()
        for name, file in list_files(scratch).items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, out / name)
    say(f"Staged {folder.name} in {out}, with {source or 'no weights'}.")
