"""`make bench`: run one model's benchmark, or each in turn."""

import argparse
import importlib
from pathlib import Path

from bench.harness import ROOT, describe_machine
from shared.telemetry import turn_off_telemetry


def main() -> None:
    folders = sorted(manifest.parent.name for manifest in ROOT.glob("*/endpoint.toml"))
    models = [
        *folders,
        "parakeet",
        "sweep",
        "bulk",
        "serving",
        "costs",
        "host",
        "recordings",
        "languages",
        "regression",
        "speakers",
        "live",
        "scoring",
        "load",
        "gpu",
    ]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="the folder described in docs/performance.md")
    parser.add_argument("--model", choices=models)
    arguments, rest = parser.parse_known_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    turn_off_telemetry()
    print(describe_machine(), flush=True)
    for model in [arguments.model] if arguments.model else models:
        importlib.import_module(f"bench.{model}").main(arguments.data.resolve(), rest)


main()
