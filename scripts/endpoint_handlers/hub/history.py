"""A repo's commits, and which of them are publishes."""

import functools
from dataclasses import replace
from itertools import pairwise

from huggingface_hub.hf_api import RepoFile

from endpoint_handlers.hub.plans import Commit
from endpoint_handlers.project import hub_client, record
from endpoint_handlers.project.hub_client import Snapshot


def read_history(head: Snapshot) -> list[Commit]:
    """Newest first. A pull request can be retitled, but its commit still writes the record."""
    api = hub_client.api()

    @functools.cache
    def record_at(commit: str) -> list[str]:
        found = api.get_paths_info(head.repo, record.NAME, revision=commit)
        return [file.blob_id for file in found if isinstance(file, RepoFile)]

    with hub_client.attempt(f"read the history of {head.repo}"):
        listed = api.list_repo_commits(head.repo, revision=head.revision)
        history = [
            Commit(one.commit_id, one.title, date=one.created_at.isoformat()) for one in listed
        ]
        titled = [n for n, each in enumerate(history) if each.is_publish or each.rolls_back_to]
        for number, (commit, parent) in enumerate(pairwise(history)):
            if number in titled:
                continue
            if written := record_at(commit.id):
                history[number] = replace(commit, retitled=written != record_at(parent.id))
            elif number > max(titled, default=-1):
                break  # the rest is from before the first publish, and can be very long
    return history
