"""`publish`: stage, check, and push those bytes in one commit."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import get_token

from endpoint_handlers.check import preflight
from endpoint_handlers.console import Failure, say, warn
from endpoint_handlers.hub import commits
from endpoint_handlers.hub.plans import PUBLISH_TITLE, Plan, plan_publish, still_ours
from endpoint_handlers.project import card, hub_client, record, speaker_models
from endpoint_handlers.project.card import Card, Credit
from endpoint_handlers.project.files import Digest, File, digests
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.preparing import prepare_weights
from endpoint_handlers.project.record import Record
from endpoint_handlers.project.staging import (
    Staged,
    add_weights,
    bundles_base_models,
    stage_code,
    write_card,
)
from endpoint_handlers.project.weights import (
    LICENCES,
    Weights,
    find_weights,
    matching,
    select,
    tensor_files,
    weight_like,
)

# A handler would load these along with new weights, or in place of their own.
_OVERRIDING = ("adapter_*", "config.json", "meta.pkl", "tokenizer.json")


@dataclass(frozen=True)
class PublishOptions:
    repo: str | None = None
    weights: str | None = None
    bundle: bool = False
    dry_run: bool = False
    force: bool = False
    public: bool = False
    create_pr: bool = False


@dataclass(frozen=True)
class Target:
    """The repo as it stands."""

    head: Snapshot
    earlier: Record
    card: Card

    @classmethod
    def read(cls, head: Snapshot) -> "Target":
        earlier = Record.parse(head.content(record.NAME), head.repo)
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

    def own_weights(self) -> Weights:
        files: dict[str, File] = {name: self.head.files[name] for name in select(self.head.files)}
        as_published = self.ours.keys() >= set(tensor_files(files))
        credit = self.earlier.weights if as_published else None
        return Weights(self.head.repo, files, credit or Credit())


def _find_target(folder: Folder, options: PublishOptions) -> Target:
    repo = options.repo or folder.name
    if not options.dry_run:
        hub_client.require_token()
    elif "/" not in repo and not get_token():
        warn("You are not logged in, so this dry run assumes a new repo.")
        return Target.read(Snapshot(f"<you>/{repo}"))
    return Target.read(Snapshot.read(hub_client.full_name(repo), missing_ok=True))


def _is_model_code(name: str) -> bool:
    return name.endswith(".py") and name != "handler.py" and "/" not in name


def _rescue_settings(staged: Staged, target: Target, kept: Weights) -> Staged:
    """Some settings exist only in the owner's model code, so a hook reads it before it goes."""
    settings = staged.folder.table("stage")
    replaced = staged.code.keys() & target.head.files.keys() - target.ours.keys()
    if (
        "hook" in settings
        and not settings.get("replaces_copy")
        and any(map(_is_model_code, replaced))
    ):
        prepared = add_weights(staged, kept, scratch=True, keep_format=True)
        return replace(prepared, weights=prepared.weights | kept.files)
    return staged


def _choose_weights(
    staged: Staged, target: Target, options: PublishOptions
) -> tuple[Staged, Weights]:
    folder, repo = staged.folder, target.head.repo
    if not options.weights and target.holds_weights(staged.code):
        if options.bundle:
            raise Failure(f"--bundle needs --weights. For the ones it has: --weights {repo}")
        say(f"{repo} keeps the weights it has.")
        weights = target.own_weights()
        return (_rescue_settings(staged, target, weights) if options.force else staged), weights
    source = options.weights or folder.weights("default")
    if not source:
        raise Failure(f"{repo} has no weights, and {folder.name} has no default. Pass --weights.")
    if not options.weights:
        say(f"{repo} has no weights, so it gets the default: {folder.table('weights')['default']}")
    weights = prepare_weights(folder, staged.path, find_weights(source))
    if weights.credit.repo == repo:
        own = target.own_weights()
        weights = replace(weights, credit=own.credit) if weights.prepared else own
    return add_weights(staged, weights, bundle=options.bundle, scratch=True), weights


def _refuse_mixed_weights(staged: Staged, head: Snapshot, plan: Plan) -> None:
    """The owner's files are never removed, so old ones could be loaded in place of the new."""
    after = {*head.files, *staged.weights} - {*plan.removed}
    left = [name for name in select(after) if name not in (*staged.files, *LICENCES)]
    if overriding := matching(left, (*tensor_files(after), *_OVERRIDING)):
        raise Failure(
            f"{head.repo} holds {', '.join(overriding)}, which would be loaded with the new "
            "weights, or in place of them. Delete those on the Hub, or publish to another repo."
        )
    if left:
        warn(f"{', '.join(left)} came with the old weights, and will stay in {head.repo}.")


def _describe_foreign(name: str) -> str:
    if name == card.NAME:
        return f"{name} (its text and licence are kept: only the handler's section is written)"
    if _is_model_code(name):
        return f"{name} (your own model code: any change you made to the model will be lost)"
    return name


def _plan(staged: Staged, target: Target, credit: Credit) -> tuple[Plan, Record]:
    """Finish the card, and work out the changes and the record that goes with them."""
    ours, present = target.ours, digests(target.head.files)
    kept = [] if staged.weights else [n for n in target.earlier.weight_files if n in ours]
    staged_record = write_card(staged, credit, target.card, target.earlier)
    bundled = [] if speaker_models.among(staged.code) else speaker_models.among(ours)
    plan = plan_publish(staged_record.files, present, ours, [*kept, *bundled])
    # A file that the owner had already, byte for byte, stays theirs.
    written = {n: d for n, d in staged_record.files.items() if n in plan.written or n in ours}
    weight_files = sorted({*kept, *(staged.weights.keys() & written)})
    files = {name: ours[name] for name in (*kept, *bundled)} | written
    return plan, replace(staged_record, files=files, weight_files=weight_files)


def _with_record(plan: Plan, head: Snapshot) -> Plan:
    if record.NAME in head.files:
        return replace(plan, changed=[*plan.changed, record.NAME])
    return replace(plan, added=[*plan.added, record.NAME])


def _create(repo: str, *, public: bool) -> Snapshot:
    with hub_client.attempt(f"create {repo}"):
        hub_client.api().create_repo(repo, private=not public, exist_ok=True)
    head = Snapshot.read(repo)
    if head.files.keys() - {".gitattributes"}:
        raise Failure(f"Someone else has just committed to {repo}. Look at it, and run again.")
    say(f"Created the {'public' if public else 'private'} repo {repo}.")
    return head


def _push(
    folder: Folder, head: Snapshot, plan: Plan, files: dict[str, File], options: PublishOptions
) -> None:
    if head.revision is None:
        head = _create(head.repo, public=options.public)
    title = PUBLISH_TITLE.format(model=folder.name)
    made, address = commits.commit(head, plan, files, title, create_pr=options.create_pr)
    if options.create_pr:
        say(f"Proposed in {address}\nThe repo stays as it is until that is merged.")
    else:
        say(f"Published {address}")
        commits.say_how_to_deploy(folder.name, head.repo, made)


def publish(folder: Folder, options: PublishOptions) -> None:
    target = _find_target(folder, options)
    head = target.head
    if target.earlier.model not in (None, folder.name) and not options.force:
        raise Failure(
            f"{head.repo} holds {target.earlier.model}, not {folder.name}. Choose another repo, "
            "or add FORCE=1 (--force) to replace it."
        )
    with tempfile.TemporaryDirectory() as scratch:
        staged = stage_code(folder, Path(scratch), bundle=options.bundle)
        options = replace(options, bundle=bundles_base_models(folder, options.bundle))
        staged, weights = _choose_weights(staged, target, options)
        plan, new_record = _plan(staged, target, weights.credit)
        if plan.empty:
            return say(f"Nothing to publish: {head.repo} is up to date, at {head.revision}.")
        if staged.weights:
            _refuse_mixed_weights(staged, head, plan)
        foreign = [_describe_foreign(name) for name in plan.foreign]
        commits.guard_foreign(head.repo, foreign, force=options.force)

        preflight.inspect(staged, weights)
        preflight.rehearse(staged, weights, bundle=options.bundle)

        record_file = staged.path / record.NAME
        record_file.write_bytes(new_record.encode())
        plan, files = _with_record(plan, head), {**staged.uploads, record.NAME: record_file}
        commits.show(plan, files, head.repo)
        if options.dry_run:
            return say("This was a dry run: nothing was written.")
        _push(folder, head, plan, files, options)
