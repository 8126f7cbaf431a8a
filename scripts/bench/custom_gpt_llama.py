"""llama.cpp at 8 bits, measured by its own programs. Its timings leave out sampling."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.harness import CACHE, PEERS_PYTHON, ROOT, THREADS

NAME = "llama.cpp Q8_0"


def _run(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=ROOT / "scripts"
    )
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def models(programs: Path, weights: str) -> tuple[Path, Path]:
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
    command = [programs / "llama-batched-bench", "-m", models(programs, weights)[1], "-t", THREADS]
    command += ["-npp", prompt, "-ntg", length - prompt, "-npl", ",".join([str(sequences)] * runs)]
    command += ["-c", 1024, "-pps", "-kvu", "--output-format", "jsonl"]

    def seconds(flash_attention: str) -> float:
        lines = re.findall(r"^\{.*\}", _run(*command, "-fa", flash_attention), re.MULTILINE)
        return float(statistics.median(json.loads(line)["t"] for line in lines))

    return sequences * (length - prompt) / min(seconds("on"), seconds("off"))


def accuracy(programs: Path, weights: str, texts: list[str]) -> dict[str, str]:
    """Against its own float32, on the second half of each 128 tokens of the same texts."""
    exact, small = models(programs, weights)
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


def _gpt2(model: Any, writer: Any) -> dict[str, Any]:
    config = model.config
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_pre("gpt-2")
    tensors = model.base_model.state_dict()
    return {name: tensor.t() if ".c_" in name else tensor for name, tensor in tensors.items()}


def _llama(model: Any, writer: Any) -> dict[str, Any]:
    """For SmolLM2's kind of Llama: with its tokenizer, and with plain rotary angles."""
    config, tensors = model.config, model.state_dict()
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_pre("smollm")
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for name, rows in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbouring values
            halves = rows.unflatten(0, (-1, 2, config.head_dim // 2))
            tensors[name] = halves.transpose(1, 2).flatten(0, 2)
    return dict(tensors)


def _convert(weights: str, file: str) -> None:
    """llama.cpp's packages come without its converter, and these need little but new names."""
    import gguf
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(weights, dtype="float32")
    config, tokenizer = model.config, AutoTokenizer.from_pretrained(weights)
    writer = gguf.GGUFWriter(file, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    table = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(table["vocab"], key=table["vocab"].get))
    writer.add_token_types([kinds[n in special] for n in range(len(table["vocab"]))])
    writer.add_token_merges([" ".join(pair) for pair in table["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in {"gpt2": _gpt2, "llama": _llama}[config.model_type](model, writer).items():
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    _convert(*sys.argv[1:])
