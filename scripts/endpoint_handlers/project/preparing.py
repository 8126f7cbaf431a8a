"""Turn what training left into weights that can be staged, with the staged repo's own code."""

import json
from dataclasses import replace
from pathlib import Path

from endpoint_handlers.console import Failure, say
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.processes import run_staged
from endpoint_handlers.project.weights import NO_WEIGHTS, Weights, find_weights, tensor_files


def prepare_weights(folder: Folder, staged: Path, weights: Weights) -> Weights:
    """Merge an adapter, choose a checkpoint, convert a format or add a tokenizer, as needed.

    A model that the folder cannot serve is refused here, before any weights are read.
    """
    if kind := folder.table("weights").get("kind"):
        out = staged / ".prepared"  # hidden, so it is never staged itself
        out.mkdir()
        arguments = ["-m", "shared.finetunes.preparing", kind, weights.source, str(out)]
        arguments += filter(None, [weights.credit.revision])
        failure = f"{folder.name} cannot use {weights.source}"
        if said := run_staged(staged, arguments, failure):
            say(said)
        report = json.loads(out.with_suffix(".json").read_bytes())
        if report["path"]:
            listed = folder.listed_files
            extras = {n: hub_client.download(weights.files[n]) for n in weights.extras(listed)}
            files = {**extras, **find_weights(report["path"], listed).files}
            credit = replace(weights.credit, base=report["base"])
            return Weights(weights.source, files, credit, prepared=report["path"])
    if not (tensor_files(weights.files) or Path(weights.source).is_file()):
        raise Failure(f"{weights.source} {NO_WEIGHTS}")
    return weights
