"""Put the model folders and shared/ into the wheel, as data for the command to stage from."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_DATA = "endpoint_handlers/data"


class FoldersAsData(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root = Path(self.root)
        sys.path.insert(0, str(root / "scripts"))
        from endpoint_handlers.project.folders import MANIFEST, list_files, source_commit

        self._scratch = tempfile.TemporaryDirectory()
        commit = Path(self._scratch.name, "SOURCE_COMMIT")
        commit.write_text(source_commit(root) or "", encoding="utf-8")
        files = {commit.name: commit, "LICENSE": root / "LICENSE"}
        for folder in (root / "shared", *(file.parent for file in root.glob(f"*/{MANIFEST}"))):
            files |= {f"{folder.name}/{name}": file for name, file in list_files(folder).items()}
        build_data["force_include"] |= {str(f): f"{_DATA}/{name}" for name, f in files.items()}
