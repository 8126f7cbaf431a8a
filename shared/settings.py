"""Settings from the environment, read once at start-up."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from shared import values
from shared.errors import RequestError, StartupError

Value = TypeVar("Value")
Default = TypeVar("Default")

MEBIBYTE = 1024 * 1024
DTYPES = ("auto", "float32", "bfloat16", "float16", "int8")
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
CGROUP = Path("/sys/fs/cgroup")


def _read(
    name: str, default: Default, convert: Callable[..., Value], *allowed: Any
) -> Value | Default:
    text = os.environ.get(name, "").strip()
    try:
        return convert(name, text, *allowed) if text else default
    except RequestError as error:
        raise StartupError(f"The environment variable {error}") from None


def env_integer(name: str, default: int, low: int = 1, high: int = 2**53) -> int:
    return _read(name, default, values.to_integer, low, high)


def env_flag(name: str, default: bool = False) -> bool:
    return _read(name, default, values.to_flag)


def env_choice(name: str, default: str, choices: Sequence[str]) -> str:
    return _read(name, default, values.to_choice, choices)


def cpu_quota(cgroup: Path = CGROUP) -> int:
    """The cores that this container may use, which can be far fewer than the host has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    for names in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdecimal():
                return min(cores, math.ceil(int(quota) / int(period)))
    return cores


@dataclass(frozen=True)
class Settings:
    """What every endpoint reads. An endpoint's own limits live beside its options."""

    device: str = "auto"
    dtype: str = "auto"
    compile: bool = False  # torch.compile for encoders, on a GPU only
    compile_mode: str = "reduce-overhead"
    threads: int = 0  # 0 follows the container's CPU quota
    strict_parameters: bool = False
    raise_errors: bool = False
    gpu_kernels: str = "auto"  # "torch" uses no fused operator

    @property
    def cores(self) -> int:
        return self.threads or cpu_quota()

    @classmethod
    def from_env(cls) -> "Settings":
        return cls(
            device=os.environ.get("DEVICE", "").strip().lower() or cls.device,
            dtype=env_choice("DTYPE", cls.dtype, DTYPES),
            compile=env_flag("ENABLE_TORCH_COMPILE", cls.compile),
            compile_mode=env_choice("TORCH_COMPILE_MODE", cls.compile_mode, COMPILE_MODES),
            threads=env_integer("THREADS", cls.threads, 0, 1024),
            strict_parameters=env_flag("STRICT_PARAMETERS"),
            raise_errors=env_flag("RAISE_ERRORS"),
            gpu_kernels=env_choice("GPU_KERNELS", cls.gpu_kernels, ("auto", "torch")),
        )
