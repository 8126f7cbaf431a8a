"""The cores and the GPU that a data engine gave to this worker, as a handler's settings."""

import os
import sys


def _is_pool_worker() -> bool:
    """`datasets` uses multiprocess, a fork of the standard module."""
    modules = filter(None, map(sys.modules.get, ("multiprocessing", "multiprocess")))
    return any(module.current_process().daemon for module in modules)


def _threads() -> str | None:
    if own := os.environ.get("THREADS", "").strip():
        return own
    # Ray and Spark both set this to a task's cores.
    if (given := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()).isdecimal():
        return given
    return "1" if _is_pool_worker() else None


def _gpus() -> str | None:
    """Ray hides the other GPUs from a task that has one, but none from a task that has none."""
    ray, spark = sys.modules.get("ray"), sys.modules.get("pyspark")
    if ray and ray.is_initialized() and (context := ray.get_runtime_context()).get_task_id():
        return None if context.get_accelerator_ids().get("GPU") else ""
    if spark and (task := spark.TaskContext.get()) and (gpu := task.resources().get("gpu")):
        return ",".join(gpu.addresses)
    return None


def worker_environment(threads: int | None) -> dict[str, str]:
    """`threads` overrides what the engine gave."""
    count = str(threads) if threads else _threads()
    tokenizers = os.environ.get("RAYON_NUM_THREADS", count)
    found = {"THREADS": count, "RAYON_NUM_THREADS": tokenizers, "CUDA_VISIBLE_DEVICES": _gpus()}
    return {name: value for name, value in found.items() if value is not None}
