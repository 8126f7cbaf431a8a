"""What a staged repo imports, read from its source."""

import ast
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SERVER = "shared/serving/"
ENTRY = "shared/entry.py"


@dataclass(frozen=True)
class Import:
    file: str
    module: str  # with its leading dots, if it is relative
    names: tuple[str, ...] = ()
    lazy: bool = False  # inside a function

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def _walk(file: str, node: ast.AST, lazy: bool) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(file, alias.name, (), lazy) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        names = tuple(alias.name for alias in node.names)
        yield Import(file, "." * node.level + (node.module or ""), names, lazy)
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = list(node.orelse)
    lazy = lazy or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in children:
        yield from _walk(file, child, lazy)


@cache  # every folder's repo holds the same shared/
def _imports_in(file: str, source: bytes) -> tuple[Import, ...]:
    return tuple(_walk(file, ast.parse(source, file, feature_version=11), False))


class Modules:
    """The Python files among a repo's. Raises SyntaxError for one that cannot be read."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self.imports = {
            name: _imports_in(name, file.read_bytes())
            for name, file in files.items()
            if name.endswith(".py")
        }
        packages = {name.partition("/")[0] for name in self.imports if "/" in name}
        self.top_level = packages | {name[:-3] for name in self.imports if "/" not in name}

    def file_of(self, module: str) -> str | None:
        path = module.replace(".", "/")
        return next((n for n in (f"{path}/__init__.py", f"{path}.py") if n in self.imports), None)

    def is_external(self, found: Import) -> bool:
        return found.package not in {"", *self.top_level, *sys.stdlib_module_names}

    def files_reached_from(self, start: str, *, serving: bool = True) -> Iterator[str]:
        """One file and all that its imports lead to, outside the server's folder.

        Unless `serving`, what the entry imports only to start the server is left out too.
        """
        waiting, seen = [start], set()
        while waiting:
            file = waiting.pop()
            if file in seen or file not in self.imports or file.startswith(SERVER):
                continue
            seen.add(file)
            yield file
            for found in self.imports[file]:
                if file == ENTRY and found.lazy and not serving:
                    continue
                parts = found.module.split(".")
                modules = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
                modules += [f"{found.module}.{name}" for name in found.names]
                waiting += filter(None, map(self.file_of, modules))

    def reached_from(self, start: str) -> Iterator[Import]:
        """The imports of the files that a default container may load."""
        for file in self.files_reached_from(start, serving=False):
            yield from self.imports[file]
