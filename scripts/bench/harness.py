"""Time contenders side by side, each in a process of its own.

A benchmark is a module named after its model folder, with `main(data: Path, arguments: list[str])`.
A contender names a factory, "bench.module:function", which is called with `settings` in the child
process and gives a function from one JSON value to another. Peers run in .venv-bench, so a
factory's module imports its engine inside the factory.
"""

import contextlib
import csv
import functools
import importlib
import importlib.util
import json
import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PEERS_PYTHON = ROOT / ".venv-bench" / "bin" / "python"
OPENVINO_PYTHON = ROOT / ".venv-openvino" / "bin" / "python"
CACHE = ROOT / "build" / "bench"  # converted weights and joined audio
THREADS = len(os.sched_getaffinity(0))

# Long enough for the last contender's idle threads to stop spinning.
_SETTLE_SECONDS = 0.03


@dataclass(frozen=True)
class Contender:
    name: str
    factory: str
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    peer: bool = False
    python: Path | None = None  # for a peer that has an environment of its own


@dataclass
class Record:
    """What one contender answered, with the time of each answer as its own process measured it."""

    startup_seconds: float = 0.0
    replies: list[Any] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_megabytes: float = 0.0


class Running:
    def __init__(self, contender: Contender, process: "subprocess.Popen[str]") -> None:
        self.contender = contender
        self._process = process
        self.record = Record()
        self.record.startup_seconds = self._exchange(contender.settings)["seconds"]

    def _exchange(self, message: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(message), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self.contender.name} stopped")
        answer: dict[str, Any] = json.loads(line)
        self.record.peak_megabytes = answer["peak_megabytes"]
        return answer

    def ask(self, task: Any, *, settle: bool = True) -> tuple[Any, float]:
        """One reply and its seconds, left out of the record."""
        time.sleep(_SETTLE_SECONDS * settle)
        answer = self._exchange(task)
        return answer["reply"], answer["seconds"]


def _end_on_failure(process: "subprocess.Popen[str]", failure: object, *_: object) -> None:
    if failure:  # or leaving would wait for the end of its task
        process.terminate()


@contextlib.contextmanager
def started(contenders: Iterable[Contender]) -> Iterator[list[Running]]:
    """Start the contenders one after another, and keep them up for several measurements."""
    with contextlib.ExitStack() as stack:
        running = []
        for contender in contenders:
            python = contender.python or (PEERS_PYTHON if contender.peer else sys.executable)
            # With CI set, OpenVINO's tools send no usage reports.
            paths = os.pathsep.join(map(str, (ROOT / "scripts", ROOT)))
            environment = {"PYTHONPATH": paths, "LOG_LEVEL": "WARNING", "CI": "true"}
            process = subprocess.Popen(
                [str(python), "-m", "bench.harness", contender.factory],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | environment | contender.environment,
            )
            stack.enter_context(process)
            stack.push(functools.partial(_end_on_failure, process))
            running.append(Running(contender, process))
        yield running


def alternate(running: Sequence[Running], tasks: Sequence[Any], warm_up: Any) -> dict[str, Record]:
    """Give each task to every contender in turn, so that the machine's drift falls on all alike."""
    for one in running:
        one.record = Record(one.record.startup_seconds)
        if warm_up is not None:
            one.ask(warm_up)
    for number, task in enumerate(tasks):
        first = number % len(running)
        for one in (*running[first:], *running[:first]):
            reply, seconds = one.ask(task)
            one.record.replies.append(reply)
            one.record.seconds.append(seconds)
    return {one.contender.name: one.record for one in running}


def load_handler(folder: str, weights: str) -> Any:
    """One of our handlers, for a factory to use."""
    spec = importlib.util.spec_from_file_location("handler", ROOT / folder / "handler.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.EndpointHandler(weights)


def read_table(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def _processor() -> dict[str, str]:
    pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def native_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & set(_processor().get("flags", "").split()))


def worth_timing(engines: Iterable[str]) -> list[str]:
    """Emulated bfloat16 is nobody's best setting, and would take most of a run."""
    return [name for name in engines if name != "bfloat16" or native_bfloat16()]


def describe_machine() -> str:
    facts, native = _processor(), native_bfloat16()
    return (
        f"{facts.get('model name', platform.machine())} (family {facts.get('cpu family')}), "
        f"{THREADS} cores, {'native' if native else 'no native'} bfloat16"
    )


def print_table(title: str, rows: Sequence[dict[str, Any]]) -> None:
    """A Markdown table, ready for the docs."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    print(f"\n{title}\n")
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), flush=True)


def _serve(factory: str) -> None:
    # Libraries print too, so the answers get a stream of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, _, name = factory.partition(":")
    function: Callable[[Any], Any] | None = None
    for line in sys.stdin:
        message, reply, start = json.loads(line), None, time.perf_counter()
        if function is None:
            function = getattr(importlib.import_module(module), name)(**message)
        else:
            reply = function(message)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        answer = {"reply": reply, "seconds": seconds, "peak_megabytes": peak}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
