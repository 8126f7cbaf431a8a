"""lm_eval against our server, beside its own `hf` model: seconds and scores for each kind of task.

Loading is left out on both sides. lm_eval's own work on a task, and the HTTP calls, are counted.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench import servers
from bench.custom_gpt import real_texts
from bench.harness import Contender, Record, alternate, print_table, started, worth_timing
from bench.scoring_tasks import TASKS, write_tasks

_FACTORY = "bench.scoring_tasks:evaluator"
_QUIET = {"TQDM_DISABLE": "1", "LMEVAL_LOG_LEVEL": "ERROR", "HF_DATASETS_OFFLINE": "1"}
_BATCH = 256  # as docs/evaluating.md advises


def _lm_eval(name: str, tasks: Path, model: str, /, **arguments: Any) -> Contender:
    settings = {"tasks": str(tasks), "model": model, "arguments": arguments}
    environment = _QUIET | {"HF_DATASETS_CACHE": str(tasks / "cache")}
    return Contender(name, _FACTORY, settings, environment, peer=True)


def stock(tasks: Path, weights: str, dtype: str, batch: int) -> Contender:
    arguments = {"pretrained": weights, "device": "cpu", "dtype": dtype, "batch_size": batch}
    return _lm_eval(f"hf {dtype}, batch {batch}", tasks, "hf", **arguments)


@contextlib.contextmanager
def ours(tasks: Path, weights: str, dtype: str) -> Iterator[Contender]:
    with servers.listening(servers.our_server("custom_gpt", weights), {"DTYPE": dtype}) as port:
        url = f"http://127.0.0.1:{port}/v1/completions"
        arguments = {"model": "any", "base_url": url, "max_length": 1025, "batch_size": _BATCH}
        yield _lm_eval(f"ours, DTYPE={dtype}", tasks, "local-completions", **arguments)


def evaluate(contenders: Sequence[Contender]) -> dict[str, Record]:
    """Each record has one reply for each of TASKS."""
    with started(contenders) as running:
        for name in TASKS:  # which also reads its data set for the first time
            for one in running:
                one.ask((name, 1))
        return alternate(running, [(name, None) for name in TASKS], None)


def _row(name: str, record: Record, peers: list[Record]) -> dict[str, Any]:
    row: dict[str, Any] = {"Model": name}
    best = [min(times) for times in zip(*(peer.seconds for peer in peers), strict=True)]
    times = zip([*TASKS, "all"], [*record.seconds, sum(record.seconds)], strict=True)
    for (task, seconds), fastest in zip(times, [*best, sum(best)], strict=True):
        row[task] = f"{seconds:.1f} s ({fastest / seconds:.2f}x)"
    for reply in record.replies:
        row |= {metric: f"{score:.5g}" for metric, score in reply["scores"].items()}
    return row


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="openai-community/gpt2")
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--dtypes", nargs="+", default=["auto", "float32"], help="ours")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32], help="hf's")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        tasks, weights = Path(name), options.weights
        write_tasks(tasks, real_texts(data)[1], options.questions)
        peers = [
            stock(tasks, weights, dtype, batch)
            for dtype in worth_timing(["float32", "bfloat16"])
            for batch in options.batches
        ]
        own = [stack.enter_context(ours(tasks, weights, dtype)) for dtype in options.dtypes]
        records = evaluate([*own, *peers])
    print_table(
        f"lm_eval on {weights}, with {options.questions} questions. In brackets: the speed over "
        "that of hf at its best setting for each task (target for DTYPE=auto: 2)",
        [_row(name, one, [records[p.name] for p in peers]) for name, one in records.items()],
    )
