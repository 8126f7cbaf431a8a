"""The published README.md: the owner's own card, if there is one, and then our section."""

import contextlib
import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

NAME = "README.md"
LICENCE_FIELDS = ("license", "license_name", "license_link")

_START = "<!-- endpoint-handlers: each publish rewrites this section. Write above or below it. -->"
_END = "<!-- endpoint-handlers: end -->"
_SECTION = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)
_FRONT_MATTER = re.compile(r"\A\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.S | re.M)


@dataclass(frozen=True)
class Credit:
    """Where weights come from. Local ones have no repo, and some declare no licence."""

    repo: str | None = None
    revision: str | None = None
    licence: dict[str, Any] = field(default_factory=dict)
    base: dict[str, str] | None = None  # the Hub repo and revision that an adapter was merged into


@dataclass(frozen=True)
class Card:
    metadata: dict[str, Any]
    front_matter: str
    text: str

    @classmethod
    def parse(cls, content: bytes) -> "Card":
        """Raises ValueError for a card that the Hub would refuse."""
        whole = content.decode()
        found = _FRONT_MATTER.match(whole)
        if found is None:
            return cls({}, "", whole)
        try:
            metadata = yaml.safe_load(found[1]) or {}
        except yaml.YAMLError as error:
            raise ValueError(f"its front matter is not valid YAML: {error}") from error
        if not isinstance(metadata, dict):
            raise ValueError("its front matter is not a list of `name: value` lines")
        return cls(metadata, found[0], whole[found.end() :])

    @property
    def licence(self) -> dict[str, Any]:
        return {name: self.metadata[name] for name in LICENCE_FIELDS if name in self.metadata}

    @property
    def section_hash(self) -> str | None:
        """Tells whether someone has edited our section."""
        found = _SECTION.search(self.text)
        return found and hashlib.sha256(found[0].replace("\r\n", "\n").encode()).hexdigest()

    def encode(self) -> bytes:
        return (self.front_matter + self.text).encode()


def _credit_text(credit: Credit) -> str:
    origin = "were provided by this repo's owner"
    if credit.repo:
        origin = (
            f"come from [{credit.repo}](https://huggingface.co/{credit.repo}), "
            f"at revision `{credit.revision}`"
        )
    licence = credit.licence.get("license_name") or credit.licence.get("license")
    terms = f" Their licence is `{licence}`." if licence else ""
    if base := credit.base:
        terms += (
            f" They are an adapter, merged into [{base['repo']}](https://huggingface.co/"
            f"{base['repo']}) at revision `{base['revision']}`, whose licence applies too."
        )
    return (
        f"\n\n## Weights in this repo\n\nThe weights {origin}.{terms} "
        "The handler's code is under Apache-2.0 (`shared/LICENSE`)."
    )


def _our_fields(ours: Card, credit: Credit | None) -> dict[str, Any]:
    """A repo's licence is that of its weights, whatever the folder's card says."""
    if credit is None:
        return ours.metadata
    dropped = (*LICENCE_FIELDS, "base_model")
    fields = {name: value for name, value in ours.metadata.items() if name not in dropped}
    origin = credit.repo or (credit.base or {}).get("repo")
    return fields | credit.licence | ({"base_model": origin} if origin else {})


def _dump(fields: dict[str, Any]) -> str:
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)


def _front_matter(existing: Card, metadata: dict[str, Any]) -> str:
    """Unchanged fields stay as typed: a round trip would turn the language `no` into `false`."""
    found = _FRONT_MATTER.match(existing.front_matter)
    if metadata == existing.metadata:
        return existing.front_matter.removesuffix("\n") + "\n" if found else ""
    lines: str = found[1] if found else ""
    same = {name for name, value in existing.metadata.items() if metadata.get(name, ...) == value}
    for name in existing.metadata.keys() - same:
        lines = re.sub(rf"(?m)^{re.escape(name)}:.*\n(?:[ -].*\n)*", "", lines)
    if new := {name: value for name, value in metadata.items() if name not in same}:
        lines += _dump(new)
    with contextlib.suppress(yaml.YAMLError):
        if (yaml.safe_load(lines) or {}) == metadata:
            return f"---\n{lines}---\n"
    return f"---\n{_dump(metadata)}---\n"  # it was not written one field to a line


def compose(
    ours: Card, credit: Credit | None, existing: Card, added_before: dict[str, Any]
) -> tuple[Card, dict[str, Any]]:
    """The card to publish, and the fields in it that are ours, for the next publish to replace."""
    theirs = {
        name: value
        for name, value in existing.metadata.items()
        if name not in added_before or added_before[name] != value
    }
    taken = {*theirs, *(LICENCE_FIELDS if "license" in theirs else ())}
    added = {name: value for name, value in _our_fields(ours, credit).items() if name not in taken}
    metadata = theirs | added
    front_matter = _front_matter(existing, metadata)

    section = f"{_START}\n\n{ours.text.strip()}{_credit_text(credit) if credit else ''}\n\n{_END}"
    text, replaced = _SECTION.subn(lambda _: section, existing.text, count=1)
    if not replaced:
        text = f"{text}\n\n{section}\n" if text.strip() else f"\n{section}\n"
    return Card(metadata, front_matter, text), added
