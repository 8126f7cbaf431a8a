"""The arguments with which vLLM starts."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from shared.errors import StartupError
from shared.runtime.device import choose_runtime
from shared.settings import Settings, env_choice, env_flag, env_integer

_FP8_CAPABILITY = (8, 9)
_CPU_CACHE_BYTES_A_CHUNK = 4 * 2 * 2048  # float32 keys and values, times layers and width


def _processor(on_gpu: bool) -> str:
    """Each of vLLM's two model runners has its own interface. On a CPU, 0.32 uses the earlier."""
    earlier = not on_gpu and importlib.util.find_spec("vllm.v1.sample.logits_processor")
    return f"vllm_whisper.{'cpu' if earlier else 'gpu'}_processor:WhisperProcessor"


def engine_arguments(folder: Path, settings: Settings, cache_width: int) -> dict[str, Any]:
    """`cache_width` is the decoder's layers times its width."""
    if settings.dtype == "int8":
        raise StartupError("DTYPE=int8 is for the torch engine, not for vLLM")
    runtime = choose_runtime(settings)
    chunks = env_integer("MAX_BATCH_CHUNKS", 128 if runtime.on_gpu else 8, high=1024)
    has_fp8 = runtime.on_gpu and torch.cuda.get_device_capability(runtime.device) >= _FP8_CAPABILITY
    arguments = {
        "model": str(folder),
        "dtype": str(runtime.dtype).removeprefix("torch."),
        "kv_cache_dtype": env_choice(
            "KV_CACHE_DTYPE", "fp8" if has_fp8 else "auto", ("auto", "fp8")
        ),
        "max_num_seqs": chunks,
        "scheduling_policy": "priority",
        "enforce_eager": not (runtime.on_gpu and env_flag("ENABLE_TORCH_COMPILE", True)),
        "enable_prefix_caching": False,  # with cross-attention it kills the engine
        "logits_processors": [_processor(runtime.on_gpu)],
        "disable_log_stats": True,
    }
    if not runtime.on_gpu:
        arguments["kv_cache_memory_bytes"] = chunks * cache_width * _CPU_CACHE_BYTES_A_CHUNK
        return arguments
    if runtime.device.index:  # vLLM takes the first GPU unless it is told
        arguments["device_ids"] = [runtime.device.index]
    # The rest of the GPU's memory is for the torch engine, which times words.
    arguments["gpu_memory_utilization"] = env_integer("GPU_MEMORY_PERCENT", 70, high=99) / 100
    return arguments
