"""The staging hook: add a graph of the staged weights, and check it."""

import sys
from pathlib import Path

from advert_classifier.checkpoint import GRAPH_FOLDER, ClassifierCheckpoint
from advert_classifier.export import export, fingerprint
from advert_classifier.session import GraphModel, check_graph, probe_logits
from advert_classifier.weights import is_bert_family
from shared.errors import StartupError
from shared.runtime.device import choose_runtime
from shared.settings import Settings
from shared.telemetry import turn_off_telemetry


def add_graph(out: Path) -> None:
    checkpoint = ClassifierCheckpoint.open(str(out))
    if checkpoint.is_graph_only or not is_bert_family(checkpoint.config):
        return
    runtime = choose_runtime(Settings(device="cpu", dtype="float32"))
    expected = probe_logits(checkpoint, runtime)
    graph = export(checkpoint, out / GRAPH_FOLDER, fingerprint(checkpoint))
    check_graph(GraphModel(graph, checkpoint, runtime), checkpoint, expected)


if __name__ == "__main__":
    turn_off_telemetry()
    try:
        add_graph(Path(sys.argv[2]))
    except (OSError, StartupError, ValueError) as error:
        sys.exit(f"The graph cannot be exported: {' '.join(str(error).split())}")
