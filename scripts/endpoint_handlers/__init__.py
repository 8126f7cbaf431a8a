"""The `endpoint-handlers` command, and `Model`. Importing it loads no handler and no `shared`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endpoint_handlers.bulk.model import Model
    from endpoint_handlers.console import Failure

__all__ = ["Failure", "Model"]

_MODULES = {"Failure": "console", "Model": "bulk.model"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
