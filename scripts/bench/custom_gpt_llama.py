"""llama.cpp at 8 bits, measured by its own programs. Its timings leave out sampling."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness import CACHE, PEERS_PYTHON, ROOT, THREADS

NAME = "llama.cpp Q8_0"


def _run(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=ROOT / "scripts"
    )
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def _models(programs: Path, weights: str) -> tuple[Path, Path]:
    exact, small = (CACHE / f"{weights.replace('/', '-')}.{kind}.gguf" for kind in ("f32", "q8_0"))
    if not small.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        _run(PEERS_PYTHON, "-m", "bench.custom_gpt_llama", weights, exact)
        _run(programs / "llama-quantize", exact, small, "Q8_0", THREADS)
    return exact, small


def speed(
    programs: Path, weights: str, sequences: int, prompt: int, length: int, runs: int
) -> float:
    """New tokens a second, the shared prompt's time included, with or without flash attention."""
    command = [programs / "llama-batched-bench", "-m", _models(programs, weights)[1], "-t", THREADS]
    command += ["-npp", prompt, "-ntg", length - prompt, "-npl", ",".join([str(sequences)] * runs)]
    command += ["-c", 1024, "-pps", "-kvu", "--output-format", "jsonl"]

    def seconds(flash_attention: str) -> float:
        lines = re.findall(r"^\{.*\}", _run(*command, "-fa", flash_attention), re.MULTILINE)
        return float(statistics.median(json.loads(line)["t"] for line in lines))

    return sequences * (length - prompt) / min(seconds("on"), seconds("off"))


def accuracy(programs: Path, weights: str, texts: list[str]) -> dict[str, str]:
    """Against its own float32, on the second half of each 128 tokens of the same texts."""
    exact, small = _models(programs, weights)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text"
        text.write_text(" ".join(one[:1400] for one in texts))
        command = [programs / "llama-perplexity", "-t", THREADS, "-c", 128, "-b", 128, "-f", text]
        command += ["--chunks", 4, "--kl-divergence-base", f"{folder}/base"]
        _run(*command, "-m", exact)
        report = _run(*command, "-m", small, "--kl-divergence")
    divergence = float(re.findall(r"Mean +KLD: +(\S+)", report)[0])
    ratio = float(re.findall(r"Mean PPL\(Q\)/PPL\(base\) *: +(\S+)", report)[0])
    return {"Engine": NAME, "KL": f"{divergence:.4f}", "Perplexity": f"{ratio - 1:+.1%}"}


def _convert(weights: str, file: str) -> None:
    """llama.cpp's packages come without its converter, and GPT-2 needs only new names."""
    import gguf
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(weights)
    config, writer = model.config, gguf.GGUFWriter(file, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    table = json.loads(AutoTokenizer.from_pretrained(weights).backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(table["vocab"], key=table["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in table["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for name, tensor in model.state_dict().items():
        stored = tensor.t() if ".c_" in name else tensor
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    _convert(*sys.argv[1:])
