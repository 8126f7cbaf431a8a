"""endpoint-handlers.json: what a publish wrote, which is all that a later one may replace."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from endpoint_handlers.console import Failure
from endpoint_handlers.project.card import Credit
from endpoint_handlers.project.files import Digest

NAME = "endpoint-handlers.json"
VERSION = 1


@dataclass(frozen=True)
class Record:
    """The default is that of a repo to which nothing has been published."""

    model: str | None = None
    source_commit: str | None = None
    files: dict[str, Digest] = field(default_factory=dict)
    weights: Credit | None = None
    weight_files: list[str] = field(default_factory=list)
    card_fields: dict[str, Any] = field(default_factory=dict)
    card_section: str | None = None

    @classmethod
    def parse(cls, content: bytes | None, where: str) -> "Record":
        if content is None:
            return cls()
        try:
            stored = json.loads(content)
            if stored["version"] > VERSION:
                raise Failure(f"A newer endpoint-handlers wrote {where}. Upgrade to work on it.")
            return cls(
                model=stored["model"],
                source_commit=stored["source_commit"],
                files={name: Digest(**digest) for name, digest in stored["files"].items()},
                weights=stored["weights"] and Credit(**stored["weights"]),
                weight_files=list(stored["weight_files"]),
                card_fields=dict(stored["card_fields"]),
                card_section=stored["card_section"],
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Failure(
                f"{NAME} in {where} is damaged ({error!r}). Restore it from the repo's history, "
                "or delete it, and every file there will count as yours."
            ) from error

    def encode(self) -> bytes:
        stored: dict[str, Any] = {"version": VERSION, **asdict(self)}
        if self.weights and not self.weights.base:  # so that earlier releases can still read it
            del stored["weights"]["base"]
        return json.dumps(stored, indent=1, sort_keys=True, default=str).encode() + b"\n"
