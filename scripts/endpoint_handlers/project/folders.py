"""Model folders, which are known only by their endpoint.toml."""

import base64
import os
import stat
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endpoint_handlers.console import Failure

MANIFEST = "endpoint.toml"

_PACKAGE = Path(__file__).resolve().parents[1]
_WHEEL_DATA = _PACKAGE / "data"
_REQUIRED = (("weights", "smoke"), ("smoke", "expect"))


def _is_project(path: Path) -> bool:
    # A sticky bit marks a folder such as /tmp, in which anyone could have planted code.
    return (
        os.path.isfile(path / "shared" / "entry.py")
        and not (path / MANIFEST).exists()
        and not path.stat().st_mode & stat.S_ISVTX
    )


def _project_around(path: Path) -> Path | None:
    return next(filter(_is_project, (path, *path.parents)), None)


def installed_root() -> Path:
    """The copy that the wheel carries, or the command's own checkout."""
    return _WHEEL_DATA if _is_project(_WHEEL_DATA) else _PACKAGE.parents[1]


def project_root() -> Path:
    """The checkout we are in, or else the one that came with the command."""
    return _project_around(Path.cwd()) or installed_root()


def make_shared_importable() -> None:
    """It is not installed as a package. This is the command's own: a fork's may be older."""
    if str(installed_root()) not in sys.path:
        sys.path.append(str(installed_root()))


def source_commit(path: Path) -> str | None:
    """The commit that a folder's files come from, with -dirty if they have changed since."""
    if path.is_relative_to(_WHEEL_DATA):
        return (_WHEEL_DATA / "SOURCE_COMMIT").read_text(encoding="utf-8") or None

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, cwd=path, stderr=subprocess.PIPE)

    try:
        changes = git("status", "--porcelain", "--untracked-files=normal", ".")
        if not (changes or git("ls-files")):  # the repo around it ignores it
            return None
        return git("rev-parse", "HEAD").decode().strip() + ("-dirty" if changes else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def is_litter(relative: Path) -> bool:
    """Caches and hidden files, which never leave a folder."""
    return any(part.startswith(".") or part == "__pycache__" for part in relative.parts)


def _is_repo_path(text: object) -> bool:
    return isinstance(text, str) and all(
        part and not part.startswith(".") for part in text.removesuffix("/").split("/")
    )


def list_files(folder: Path) -> dict[str, Path]:
    """A folder's files, by their path in a repo."""
    found = ((file.relative_to(folder), file) for file in sorted(folder.rglob("*")))
    return {name.as_posix(): file for name, file in found if file.is_file() and not is_litter(name)}


@dataclass(frozen=True)
class Folder:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Folder":
        file = path / MANIFEST
        try:
            manifest = tomllib.loads(file.read_text(encoding="utf-8"))
        except ValueError as error:
            raise Failure(f"{file} is not valid TOML: {error}") from error
        folder = cls(path.resolve(), manifest)
        for table, key in _REQUIRED:
            if key not in folder.table(table):
                raise Failure(f"{file} needs `{key}` under [{table}]")
        if not {"audio", "inputs"} & folder.table("smoke").keys():
            raise Failure(f"{file} needs `inputs` or `audio` under [smoke]")
        for pattern in (pattern for choices in folder.listed_files for pattern in choices):
            if not _is_repo_path(pattern):
                raise Failure(
                    f"{file} lists {pattern!r} under [weights]. Give a path inside the weights' "
                    "folder, with no part that starts with a dot."
                )
        return folder

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def root(self) -> Path:
        """Where this folder's shared/ is."""
        return _project_around(self.path) or project_root()

    @property
    def repo(self) -> str:
        """The default for --repo. Without an owner, it is the user's."""
        # A line at the end of the file falls into its last table, and the wrong repo would be used.
        for name in ("deploy", "run", "stage", "smoke", "memory"):
            if "repo" in self.table(name):
                raise Failure(f"Move `repo` from [{name}] to the top of {self.path / MANIFEST}.")
        repo = self.manifest.get("repo", self.name)
        if not isinstance(repo, str):
            raise Failure(f'`repo` in {self.path / MANIFEST} must be a text: "owner/name"')
        return repo

    def table(self, name: str) -> dict[str, Any]:
        table = self.manifest.get(name, {})
        if not isinstance(table, dict):
            raise Failure(f"`{name}` in {self.path / MANIFEST} must be a table: [{name}]")
        return table

    def weights(self, kind: str) -> str | None:
        """The "default" or "smoke" weights: a Hub id, or the path of one of its sub-folders."""
        source = self.table("weights").get(kind)
        return str(self.path / source) if source and (self.path / source).is_dir() else source

    def _file_choices(self, key: str, default: list[str]) -> list[list[str]]:
        entries = self.table("weights").get(key, default)
        if not isinstance(entries, list):
            raise Failure(f"`{key}` under [weights] in {self.path / MANIFEST} must be a list.")
        return [entry if isinstance(entry, list) else [entry] for entry in entries]

    @property
    def required_files(self) -> list[list[str]]:
        """Patterns of the files that weights need. Any one of an inner list is enough."""
        return self._file_choices("files", ["config.json"])

    @property
    def listed_files(self) -> list[list[str]]:
        """The required files' patterns, and those of the optional ones."""
        return self.required_files + self._file_choices("optional_files", [])

    @property
    def converts_pickles(self) -> bool:
        return bool(self.table("weights").get("convert_pickles", True))

    @property
    def base_models(self) -> dict[str, str]:
        """The key in config.json that names each, by the sub-folder that it is bundled in."""
        return dict(self.table("weights").get("base_models", {}))

    @property
    def takes_audio(self) -> bool:
        return "audio" in self.table("smoke")

    def sample_inputs(self) -> list[Any]:
        """The sample request's texts, or its one recording as bytes."""
        smoke = self.table("smoke")
        if self.takes_audio:
            return [(self.path / smoke["audio"]).read_bytes()]
        return smoke["inputs"] if isinstance(smoke["inputs"], list) else [smoke["inputs"]]

    def sample_request(self, *, as_json: bool = True) -> dict[str, Any]:
        """As JSON, which every container takes, a recording is in base64."""
        smoke = self.table("smoke")
        inputs = self.sample_inputs()[0] if self.takes_audio else smoke["inputs"]
        if as_json and self.takes_audio:
            inputs = base64.b64encode(inputs).decode()
        return {"inputs": inputs, "parameters": smoke.get("parameters", {})}


def all_folders() -> list[Folder]:
    return [Folder.read(file.parent) for file in sorted(project_root().glob(f"*/{MANIFEST}"))]


def find_folder(model: str) -> Folder:
    """A folder by its name, or by its path."""
    for path in (Path(model).expanduser(), project_root() / model):
        if (path / MANIFEST).is_file():
            return Folder.read(path)
    names = ", ".join(file.parent.name for file in sorted(project_root().glob(f"*/{MANIFEST}")))
    raise Failure(f"There is no model {model!r}. Choose one of {names}, or give a folder's path.")
