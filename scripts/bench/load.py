"""The `load` command's rate beside the benchmarks' own client, on one server, taking turns."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import servers
from bench.harness import print_table, read_table
from shared.checkpoints.locating import locate

_CLIENTS = 4
_TOKENS = 16
_GENERATE = {"max_new_tokens": _TOKENS, "num_return_sequences": 1, "ignore_eos": True}


def _load(
    folder: str, port: int, texts: list[str], batch: int, parameters: dict[str, Any]
) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        source, report = Path(scratch, "in.jsonl"), Path(scratch, "out.json")
        source.write_text("\n".join(map(json.dumps, texts)))
        options = {"url": f"http://127.0.0.1:{port}", "out": report, "batch": batch, "seconds": 600}
        options |= {"max-clients": _CLIENTS, "max-requests": len(texts) // batch}
        line = [
            str(Path(sys.executable).with_name("endpoint-handlers")),
            "load",
            folder,
            str(source),
        ]
        line += [f"--{name}={value}" for name, value in options.items()]
        line += [f"--parameter={name}={json.dumps(value)}" for name, value in parameters.items()]
        subprocess.run(line, check=True, capture_output=True)
        return float(json.loads(report.read_bytes())["steps"][-1]["rate"])


def _bench(port: int, texts: list[str], batch: int, parameters: dict[str, Any]) -> float:
    groups = (texts[n : n + batch] if batch > 1 else texts[n] for n in range(0, len(texts), batch))
    requests = [servers.json_request({"inputs": one, "parameters": parameters}) for one in groups]
    start = time.perf_counter()
    servers.send_all(port, requests, _CLIENTS)
    return len(texts) * parameters.get("max_new_tokens", 1) / (time.perf_counter() - start)


def main(data: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_known_args(arguments)[0].runs
    table = read_table(data / "jobs" / "sentences.tsv")
    sentences = list(dict.fromkeys(row["text"] for row in table))
    prompts = [" ".join(text.split()[:6]) for text in sentences[:16]]
    work: dict[tuple[str, str], list[tuple[list[str], int, dict[str, Any]]]] = {
        ("bert_oja_skillless", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"): [
            (sentences[:128], 1, {}),
            (sentences[:256], 32, {}),
        ],
        ("custom_gpt", "openai-community/gpt2"): [(prompts, 1, _GENERATE)],
    }
    rows = []
    for (folder, weights), cases in work.items():
        with servers.listening(servers.our_server(folder, str(locate(weights))), {}) as port:
            for case in cases:
                pairs = [(_load(folder, port, *case), _bench(port, *case)) for _ in range(runs)]
                ours, theirs = map(statistics.median, zip(*pairs, strict=True))
                rates = {"load": f"{ours:.1f}", "Benchmark": f"{theirs:.1f}"}
                row = {"Folder": folder, "Texts a request": str(case[1])}
                rows.append(row | rates | {"Ratio": f"{ours / theirs:.2f}"})
    print_table(f"Texts or tokens a second, with {_CLIENTS} clients", rows)
