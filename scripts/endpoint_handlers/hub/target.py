"""A Hub repo as it stands, and which of its files a publish wrote."""

import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from endpoint_handlers.console import Failure
from endpoint_handlers.hub.plans import still_ours
from endpoint_handlers.project import card, record
from endpoint_handlers.project.card import Card, Credit
from endpoint_handlers.project.files import Digest, File, digests
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.record import PublishRecord
from endpoint_handlers.project.weights import (
    Weights,
    matching,
    pickled_tensors,
    select,
    tensor_files,
    weight_like,
)


def _loaded_pickles(names: Collection[str], folder: Folder) -> list[str]:
    """At the top level, and in the sub-folders of bundled base models."""
    return [
        prefix + name
        for prefix in ("", *(f"{role}/" for role in folder.base_models))
        for name in pickled_tensors([n.removeprefix(prefix) for n in names if n.startswith(prefix)])
    ]


def conversions_of(pickles: Iterable[str], names: Iterable[str]) -> list[str]:
    """Those of `names` which converting these pickles would write."""
    patterns = [
        posixpath.join(parent, "adapter_*" if name == "adapter_model.bin" else "model*")
        for parent, name in map(posixpath.split, pickles)
    ]
    return matching(names, [f"{pattern}.safetensors*" for pattern in patterns])


@dataclass(frozen=True)
class TargetRepo:
    head: Snapshot
    earlier: PublishRecord
    card: Card

    @classmethod
    def read(cls, head: Snapshot) -> "TargetRepo":
        earlier = PublishRecord.parse(head.content(record.NAME), head.repo)
        try:
            return cls(head, earlier, Card.parse(head.content(card.NAME) or b""))
        except ValueError as error:
            raise Failure(f"Mend the card of {head.repo} first: {error}") from error

    @property
    def ours(self) -> dict[str, Digest]:
        present = digests(self.head.files)
        ours = still_ours(self.earlier.files, present)
        # Only our section of the card is ever rewritten, so edits around it are safe.
        untouched = self.card.section_hash and self.card.section_hash == self.earlier.card_section
        if card.NAME in present and (untouched or not self.card.text.strip()):
            ours[card.NAME] = present[card.NAME]
        return ours

    def holds_weights(self, code: Collection[str]) -> bool:
        """Smoke weights ship as code, and do not count."""
        earlier_code = self.ours.keys() - self.earlier.weight_files
        return bool(weight_like(self.head.files.keys() - code - earlier_code))

    def own_weights(self, folder: Folder, without: Collection[str] = ()) -> Weights:
        names = select(self.head.files.keys() - without, folder.listed_files)
        files: dict[str, File] = {name: self.head.files[name] for name in names}
        as_published = self.ours.keys() >= set(tensor_files(files))
        credit = self.earlier.weights if as_published else None
        return Weights(self.head.repo, files, credit or Credit())

    @property
    def conversions(self) -> list[str]:
        """The safetensors that a publish made of the owner's pickles."""
        return conversions_of(self.earlier.converted_from, self.ours)

    def pickles(self, folder: Folder) -> dict[str, Digest]:
        """The pickles that a handler would load if their conversions were not there."""
        names = _loaded_pickles(self.head.files.keys() - self.conversions, folder)
        return {name: self.head.files[name].digest for name in names}

    def needs_conversion(self, folder: Folder) -> bool:
        """A pickle is loaded, or the owner has uploaded one that an older conversion hides."""
        converted = self.earlier.converted_from
        changed = any(not now.matches(converted.get(n)) for n, now in self.pickles(folder).items())
        return folder.converts_pickles and (
            changed or bool(_loaded_pickles(self.head.files, folder))
        )

    def refuse_outdated_conversion(self, folder: Folder) -> None:
        if self.conversions and self.needs_conversion(folder):
            repo = self.head.repo
            raise Failure(
                f"{', '.join(self.pickles(folder))} in {repo} changed after the last publish, so "
                "the earlier weights would be loaded. Convert it first: "
                f"endpoint-handlers publish {folder.name} --repo {repo}"
            )
