"""The arguments and options that several commands share, and options in groups."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from endpoint_handlers.console import Failure


def _export_tokenizer(source: str | None) -> str | None:
    """Handlers read TOKENIZER, and every process that a command starts inherits it."""
    if source:
        path = Path(source).expanduser()
        source = os.environ["TOKENIZER"] = str(path.absolute()) if path.exists() else source
    return source


ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A model folder's name or path.")]
ModelsArgument = Annotated[
    str, Argument(metavar="MODEL", help="A model folder's name or path, or all.")
]
WeightsSource = Annotated[
    str | None,
    Option(metavar="ID_OR_PATH", help="A Hub repo, a folder, an adapter or a checkpoint file."),
]
Tokenizer = Annotated[
    str | None,
    Option(
        metavar="ID_OR_PATH",
        envvar="TOKENIZER",
        callback=_export_tokenizer,
        help="A Hub repo or a folder with the tokenizer, for weights that have none.",
    ),
]
Repo = Annotated[
    str | None,
    Option(metavar="OWNER/NAME", help="Default: `repo` in endpoint.toml, or <you>/<MODEL>."),
]
Bundle = Annotated[bool, Option("--bundle", help="Include the base models and the speaker models.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would change, and write nothing.")]
Json = Annotated[
    bool, Option("--json", help="Print one JSON object, and all else to standard error.")
]
Force = Annotated[bool, Option("--force", help="Also replace files that no publish wrote.")]
Parameter = Annotated[
    list[str] | None,
    Option(
        "--parameter",
        "-p",
        metavar="NAME=VALUE",
        help="For the handler. Repeatable. NAME[]=VALUE adds to a list.",
    ),
]
EndpointToken = Annotated[
    str | None,
    Option(
        envvar="ENDPOINT_TOKEN", help="For --url. Default: your Hub login, on the platform only."
    ),
]
Wait = Annotated[int, Option(min=0, help="Seconds to wait for a busy endpoint.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Keep no backup of an output that is replaced.")
]

WAIT_SECONDS = 900


def _flattened(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            yield from _flattened(group)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    """No option has a group's name, so a parameter that has no value is a group."""
    arguments = {
        name: values[name] if name in values else _call(parameter.annotation, values)
        for name, parameter in inspect.signature(function).parameters.items()
    }
    return function(**arguments)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options. Typer sees its fields, and those of any inside."""
    flat = functools.wraps(command)(lambda **values: _call(command, values))
    flat.__signature__ = inspect.Signature(list(_flattened(command)))  # type: ignore[attr-defined]
    return flat


def refuse_options(reason: str, **values: Any) -> None:
    """Fail if any of these options was given. `reason` follows its flag in the message."""
    for name, value in values.items():
        if value is not None:
            raise Failure(f"--{name.replace('_', '-')} {reason}")
