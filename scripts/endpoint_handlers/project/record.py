"""endpoint-handlers.json: what a publish wrote, which is all that a later one may replace."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from endpoint_handlers.console import Failure
from endpoint_handlers.project.card import Credit
from endpoint_handlers.project.files import Digest

NAME = "endpoint-handlers.json"
VERSION = 2


@dataclass(frozen=True)
class PublishRecord:
    """The default is that of a repo to which nothing has been published."""

    model: str | None = None
    source_commit: str | None = None  # of the project, which gave shared/
    folder_commit: str | None = None  # of the model folder, which may be in another git repo
    files: dict[str, Digest] = field(default_factory=dict)
    weights: Credit | None = None
    weight_files: list[str] = field(default_factory=list)
    converted_from: dict[str, Digest] = field(default_factory=dict)  # the owner's pickles
    card_fields: dict[str, Any] = field(default_factory=dict)
    card_section: str | None = None

    @classmethod
    def parse(cls, content: bytes | None, where: str) -> "PublishRecord":
        if content is None:
            return cls()
        try:
            stored = json.loads(content)
            if stored["version"] > VERSION:
                raise Failure(f"A newer endpoint-handlers wrote {where}. Upgrade to work on it.")
            if stored["version"] == 1:
                stored |= {"folder_commit": None, "converted_from": {}}
            stored["weights"] = stored["weights"] and Credit(**stored["weights"])
            for name in ("files", "converted_from"):
                stored[name] = {file: Digest(**digest) for file, digest in stored[name].items()}
            stored["weight_files"] = list(stored["weight_files"])
            stored["card_fields"] = dict(stored["card_fields"])
            return cls(**{one.name: stored[one.name] for one in fields(cls)})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Failure(
                f"{NAME} in {where} is damaged ({error!r}). Restore it from the repo's history, "
                "or delete it, and every file there will count as yours."
            ) from error

    def encode(self) -> bytes:
        stored: dict[str, Any] = {"version": VERSION, **asdict(self)}
        return json.dumps(stored, indent=1, sort_keys=True, default=str).encode() + b"\n"
