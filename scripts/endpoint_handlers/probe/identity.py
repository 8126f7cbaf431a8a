"""Whether an endpoint runs the model that was named, since `load` reports under that name."""

from typing import Any

from endpoint_handlers.client.models import Answer
from endpoint_handlers.client.remote import Endpoint
from endpoint_handlers.client.transcripts import is_transcript
from endpoint_handlers.console import Failure
from endpoint_handlers.project.folders import Folder, all_folders


def _field_names(reply: Any) -> set[str]:
    """In lists of any depth, since handlers differ in how they wrap a lone input's result."""
    if isinstance(reply, list):
        return {name for one in reply for name in _field_names(one)}
    return set(reply) if isinstance(reply, dict) else set()


def _fits(folder: Folder, answer: Answer) -> bool:
    if folder.takes_audio and is_transcript(answer.reply):
        return True
    expected = _field_names(folder.table("smoke")["expect"])
    return answer.error is None and expected <= _field_names(answer.reply)


def serves(root: str | None, fingerprint: str | None) -> str:
    """The end of a sentence about an endpoint."""
    if not root:
        return "does not say which weights it serves"
    return f"serves {root}" + (f", with the fingerprint {fingerprint}" if fingerprint else "")


def refuse_another_model(endpoint: Endpoint, folder: Folder, answer: Answer) -> None:
    """`answer` is to the folder's sample, without the sample's parameters."""
    # A copy of a folder may have any name, so only the name of another model proves anything.
    models, card = {one.name for one in all_folders()}, endpoint.served()
    served = card and card.folder
    if served != folder.name and {served, folder.name} <= models:
        raise Failure(f"{endpoint.shown} runs {served}, not {folder.name}. Name that model.")
    if not _fits(folder, answer):  # the sample's list or parameters may shape the reply
        answer = endpoint.send(endpoint.request(**folder.sample_request(as_json=False)))
    if answer.error is not None:
        raise Failure(f"{endpoint.shown} refused {folder.name}'s sample: {answer.message}")
    if not _fits(folder, answer):
        raise Failure(f"{endpoint.shown} does not reply as {folder.name} does. Name its model.")
