"""Render a checkpoint's chat template in Jinja's sandbox, with what transformers gives one."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from shared.chat import Message
from shared.errors import RequestError, StartupError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and here changes nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _refuse_private(*names: object) -> None:
    """Jinja itself looks up names such as `__html__` on an object, outside the sandbox's checks."""
    for name in names:
        if str(name).startswith("_"):
            _raise_exception(f"a namespace may not have the attribute {name}")


def _namespace(*pairs: Any, **more: Any) -> Namespace:
    attributes = dict(*pairs, **more)
    _refuse_private(*attributes)
    return Namespace(attributes)


def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter escapes HTML.
    sandbox.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False, **how}
    )
    sandbox.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        namespace=_namespace,
        dict=lambda *pairs, **more: dict(*pairs, **more),  # the class would lend its methods
    )
    tree = sandbox.parse(source)
    _refuse_private(*(assigned.attr for assigned in tree.find_all(nodes.NSRef)))
    return sandbox.from_string(tree)


class ChatTemplate:
    """`named_tokens` are the texts of `bos_token` and its like."""

    def __init__(self, origin: Path, source: str, named_tokens: Mapping[str, str]) -> None:
        try:
            self._template = _compile(source)
        except jinja2.TemplateError as error:
            raise StartupError(f"The chat template in {origin} is broken: {error}") from error
        self._fixed = {"tools": None, "documents": None, "add_generation_prompt": True}
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next turn."""
        try:
            return self._template.render(
                {**variables, **self._named_tokens, **self._fixed, "messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"messages do not suit the model's chat template: {error}"
            raise RequestError(message, parameter="messages") from None
