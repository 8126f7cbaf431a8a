"""The environment variables that a repo's code reads, found in its source."""

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from endpoint_handlers.project.imports import ENTRY, SERVER

_NAME = re.compile("[A-Z][A-Z0-9_]{2,}")
_READER = re.compile(r"(\w+\.)*(env_\w+|getenv|environ(\.get|\.setdefault)?)")


@dataclass(frozen=True)
class Reading:
    """One place that reads a setting."""

    file: str
    reader: str = ""  # such as env_integer
    # What the call allows, as far as the source spells it out: `choices`, `low` and `high`.
    bounds: dict[str, Any] = field(default_factory=dict)

    @property
    def is_typed(self) -> bool:
        return self.reader.startswith("env_")

    @property
    def in_server(self) -> bool:
        return self.file.startswith(SERVER) or self.file == ENTRY


def _constants(*trees: ast.Module) -> dict[str, ast.expr | None]:
    """The modules' top-level assignments. A name that has several is None."""
    found: dict[str, ast.expr | None] = {}
    for node in (node for tree in trees for node in tree.body):
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            found[target.id] = None if target.id in found else node.value
    return found


def _bounds(call: ast.Call, reader: str, constants: Mapping[str, Any]) -> dict[str, Any]:
    names = ("choices",) if reader == "env_choice" else ("low", "high")
    given = dict(zip(names, call.args[2:], strict=False))
    given |= {str(word.arg): word.value for word in call.keywords if word.arg in names}
    bounds = {}
    for name, node in given.items():
        with contextlib.suppress(ValueError):  # it is only known when the code runs
            value = constants.get(node.id) if isinstance(node, ast.Name) else None
            bounds[name] = ast.literal_eval(value or node)
    return bounds


def _text(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _readings(
    file: str, tree: ast.Module, constants: Mapping[str, Any]
) -> Iterator[tuple[str, Reading]]:
    named, indirect = set(), False
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.args:
            function, first = node.func, node.args[0]
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            function, first = node.value, node.slice
        else:
            continue
        if not _READER.fullmatch(called := ast.unparse(function)):
            continue
        if name := _text(first):
            reader = called.rpartition(".")[2]
            bounds = _bounds(node, reader, constants) if isinstance(node, ast.Call) else {}
            named.add(name)
            yield name, Reading(file, reader, bounds)
        else:
            indirect = True
    # The name then comes from elsewhere in the file. The server does so only to report on every
    # model's settings, whichever it serves.
    if indirect and not file.startswith(SERVER):
        for name in {*filter(None, map(_text, ast.walk(tree)))} - named:
            if _NAME.fullmatch(name):
                yield name, Reading(file)


def find_settings(sources: Mapping[str, bytes]) -> dict[str, list[Reading]]:
    """`sources` are a repo's Python files, by their paths."""
    trees = {}
    for file, source in sources.items():
        with contextlib.suppress(SyntaxError, ValueError):  # an owner's script that is never run
            trees[file] = ast.parse(source)
    constants = _constants(*trees.values())
    found: dict[str, list[Reading]] = {}
    for file, tree in trees.items():
        for name, reading in _readings(file, tree, constants | _constants(tree)):
            found.setdefault(name, []).append(reading)
    return found
