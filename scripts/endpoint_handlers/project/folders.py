"""Model folders, which are known only by their endpoint.toml."""

import base64
import functools
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endpoint_handlers.console import Failure

MANIFEST = "endpoint.toml"

_PACKAGE = Path(__file__).resolve().parents[1]
_REQUIRED = (("weights", "smoke"), ("smoke", "expect"))


def _is_project(path: Path) -> bool:
    return (path / "shared" / "entry.py").is_file() and not (path / MANIFEST).exists()


def project_root() -> Path:
    """The checkout we are in, or else the copy that the wheel carries, or its own checkout."""
    return next(filter(_is_project, (Path.cwd(), _PACKAGE / "data")), _PACKAGE.parents[1])


def source_commit(root: Path) -> str | None:
    """The commit that a project's files come from, with -dirty if they have changed since."""
    if (root / "SOURCE_COMMIT").is_file():
        return (root / "SOURCE_COMMIT").read_text(encoding="utf-8") or None
    if not (root / ".git").exists():
        return None
    git = functools.partial(subprocess.check_output, cwd=root, text=True, stderr=subprocess.PIPE)
    try:
        changes = git(["git", "--no-optional-locks", "status", "--porcelain"])
        return git(["git", "rev-parse", "HEAD"]).strip() + ("-dirty" if changes else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def is_litter(relative: Path) -> bool:
    """Caches and hidden files, which never leave a folder."""
    return any(part.startswith(".") or part == "__pycache__" for part in relative.parts)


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
        return folder

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def root(self) -> Path:
        """Where this folder's shared/ is."""
        return self.path.parent if _is_project(self.path.parent) else project_root()

    def table(self, name: str) -> dict[str, Any]:
        table = self.manifest.get(name, {})
        if not isinstance(table, dict):
            raise Failure(f"`{name}` in {self.path / MANIFEST} must be a table: [{name}]")
        return table

    def weights(self, kind: str) -> str | None:
        """The "default" or "smoke" weights: a Hub id, or the path of one of its sub-folders."""
        source = self.table("weights").get(kind)
        return str(self.path / source) if source and (self.path / source).is_dir() else source

    def sample_request(self) -> dict[str, Any]:
        """The sample as JSON, which every container takes."""
        smoke = self.table("smoke")
        inputs = smoke.get("inputs")
        if "audio" in smoke:
            inputs = base64.b64encode((self.path / smoke["audio"]).read_bytes()).decode()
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


def find_folders(model: str) -> list[Folder]:
    return all_folders() if model == "all" else [find_folder(model)]
