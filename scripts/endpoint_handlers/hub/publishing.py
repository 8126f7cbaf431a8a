"""`publish`: stage, check, and push those bytes in one commit."""

from dataclasses import replace
from typing import Any

from huggingface_hub import get_token

from endpoint_handlers.check import preflight
from endpoint_handlers.console import Failure, say, warn
from endpoint_handlers.hub import commits
from endpoint_handlers.hub.kept_weights import ChosenWeights, is_model_code, keep_weights
from endpoint_handlers.hub.options import PublishOptions
from endpoint_handlers.hub.plans import PUBLISH_TITLE, CommitPlan, plan_publish
from endpoint_handlers.hub.target import TargetRepo, conversions_of
from endpoint_handlers.project import card, hub_client, record, speaker_models
from endpoint_handlers.project.files import File, digests
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.preparing import prepare_weights
from endpoint_handlers.project.processes import staging_folder
from endpoint_handlers.project.record import PublishRecord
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
    base_models,
    find_weights,
    matching,
    select,
    tensor_files,
)

# A handler, or vLLM, would load these along with new weights, or in place of their own.
_OVERRIDING = (
    *("model*.safetensors*", "adapter_*", "config.json", "generation_config.json"),
    *("endpoint_config.json", "*processor_config.json", "meta.pkl", "tokenizer*.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)
# tokenizer.json takes the place of these.
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "*.model")


def _find_target(folder: Folder, options: PublishOptions) -> TargetRepo:
    repo = options.repo or folder.repo
    if not options.dry_run:
        hub_client.require_token()
    elif "/" not in repo and not get_token():
        warn("You are not logged in, so this dry run assumes a new repo.")
        return TargetRepo.read(Snapshot(f"<you>/{repo}"))
    return TargetRepo.read(Snapshot.read(hub_client.full_name(repo), missing_ok=True))


def _choose_weights(staged: Staged, target: TargetRepo, options: PublishOptions) -> ChosenWeights:
    folder, repo = staged.folder, target.head.repo
    if not options.weights and target.holds_weights(staged.code):
        if options.bundle:
            raise Failure(f"--bundle needs --weights. For the ones it has: --weights {repo}")
        say(f"{repo} keeps the weights it has.")
        return keep_weights(staged, target, force=options.force)
    source = options.weights or folder.weights("default")
    if not source:
        raise Failure(f"{repo} has no weights, and {folder.name} has no default. Pass --weights.")
    if not options.weights:
        say(f"{repo} has no weights, so it gets the default: {folder.table('weights')['default']}")
    weights = prepare_weights(folder, staged.path, find_weights(source, folder.listed_files))
    if weights.credit.repo == repo:
        target.refuse_outdated_conversion(folder)
        own = target.own_weights(folder)
        weights = replace(weights, credit=own.credit) if weights.prepared else own
    return ChosenWeights(
        add_weights(staged, weights, bundle=options.bundle, scratch=True), weights, {}
    )


def _refuse_mixed_weights(
    staged: Staged, weights: Weights, head: Snapshot, plan: CommitPlan
) -> None:
    """The owner's files are never removed, so old ones could be loaded in place of the new."""
    after, listed = {*head.files, *staged.weights} - {*plan.removed}, staged.folder.listed_files
    left = after - {*staged.files, *LICENCES, record.NAME}
    if weights.source == head.repo:  # they belong together, but an adapter is now merged
        overriding = matching(left, ["adapter_*"] if weights.prepared else [])
    else:
        extras = {*select(after, listed)} - {*select(after)}
        vocabularies = () if "tokenizer.json" in staged.weights else _VOCABULARIES
        top = (name for name in left if "/" not in name)
        overriding = matching(top, (*tensor_files(after), *_OVERRIDING, *vocabularies))
        overriding += left & {*extras, *(f"{r}/config.json" for r in staged.folder.base_models)}
    if overriding:
        raise Failure(
            f"{head.repo} holds {', '.join(sorted({*overriding}))}, which would be loaded with the "
            "new weights, or in place of them. Delete those on the Hub, or publish to another repo."
        )


def _refuse_to_expose(choice: ChosenWeights, head: Snapshot) -> None:
    staged, weights = choice.staged, choice.weights
    if head.revision is None or head.restricted:
        return
    bases = base_models(staged.folder, weights).items()
    sources = [repo for role, repo in bases if f"{role}/config.json" in staged.weights]
    if weights.source != head.repo:
        sources += filter(None, [weights.credit.repo])
    if weights.prepared and weights.credit.base:
        sources.append(weights.credit.base["repo"])
    for source in sources:
        if Snapshot.read(source, missing_ok=True).restricted:
            raise Failure(
                f"{source} is private or gated, and anyone could take its weights from "
                f"{head.repo}, which is public. Choose another repo, or add PUBLIC=1 (--public)."
            )


def _describe_foreign(name: str) -> str:
    if name == card.NAME:
        return f"{name} (its text and licence are kept: only the handler's section is written)"
    if is_model_code(name):
        return f"{name} (your own model code: any change you made to the model will be lost)"
    return name


def plan_changes(choice: ChosenWeights, target: TargetRepo) -> tuple[CommitPlan, PublishRecord]:
    """Finish the card, and work out the changes and the record that goes with them."""
    staged, ours, present = choice.staged, target.ours, digests(target.head.files)
    kept = [name for name in target.earlier.weight_files if name in ours and name in choice.kept]
    staged_record = write_card(staged, choice.weights.credit, target.card, target.earlier)
    bundled = [] if speaker_models.among(staged.code) else speaker_models.among(ours)
    plan = plan_publish(staged_record.files, present, ours, [*kept, *bundled])
    # A file that the owner had already, byte for byte, stays theirs.
    written = {n: d for n, d in staged_record.files.items() if n in plan.written or n in ours}
    weight_files = sorted({*kept, *(staged.weights.keys() & written)})
    files = {name: ours[name] for name in (*kept, *bundled)} | written
    pickles = target.pickles(staged.folder) if choice.weights.source == target.head.repo else {}
    converted = {
        name: digest
        for name, digest in pickles.items()
        if name not in plan.removed and conversions_of([name], weight_files)
    }
    return plan, replace(
        staged_record, files=files, weight_files=weight_files, converted_from=converted
    )


def _with_record(plan: CommitPlan, head: Snapshot) -> CommitPlan:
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
    head: Snapshot,
    plan: CommitPlan,
    files: dict[str, File],
    written: PublishRecord,
    options: PublishOptions,
) -> dict[str, Any]:
    if head.revision is None:
        head = _create(head.repo, public=options.public)
    message = commits.Message(PUBLISH_TITLE.format(model=written.model), written)
    made, address = commits.commit(head, plan, files, message, create_pr=options.create_pr)
    if options.create_pr:
        say(f"Proposed in {address}\nThe repo stays as it is until that is merged.")
    else:
        say(f"Published {address}")
        commits.say_how_to_deploy(str(written.model), head.repo, made)
    return commits.report(head, plan, made, address)


def publish(folder: Folder, options: PublishOptions) -> dict[str, Any]:
    target = _find_target(folder, options)
    head = target.head
    if target.earlier.model not in (None, folder.name) and not options.force:
        raise Failure(
            f"{head.repo} holds {target.earlier.model}, not {folder.name}. Choose another repo, "
            "or add FORCE=1 (--force) to replace it."
        )
    with staging_folder() as scratch:
        staged = stage_code(folder, scratch, bundle=options.bundle)
        options = replace(options, bundle=bundles_base_models(folder, options.bundle))
        choice = _choose_weights(staged, target, options)
        staged, weights = choice.staged, choice.weights
        plan, new_record = plan_changes(choice, target)
        # A pickle that was saved again may give the same safetensors, and only the record changes.
        if plan.empty and not (target.conversions and target.needs_conversion(folder)):
            say(f"Nothing to publish: {head.repo} is up to date, at {head.revision}.")
            return commits.report(head, plan)
        _refuse_mixed_weights(staged, weights, head, plan)
        if not options.public:
            _refuse_to_expose(choice, head)
        foreign = [_describe_foreign(name) for name in plan.foreign]
        commits.guard_foreign(head.repo, foreign, force=options.force)

        preflight.inspect(staged, weights)
        preflight.rehearse(staged, weights, choice.kept, bundle=options.bundle)

        record_file = staged.path / record.NAME
        record_file.write_bytes(new_record.encode())
        plan, files = _with_record(plan, head), {**staged.uploads, record.NAME: record_file}
        commits.show(plan, files, head.repo)
        if options.dry_run:
            say("This was a dry run: nothing was written.")
            return commits.report(head, plan)
        return _push(head, plan, files, new_record, options)
