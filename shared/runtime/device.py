"""Choose the device, the precision and the thread count."""

import functools
from dataclasses import dataclass, replace

import torch

from shared.errors import StartupError
from shared.runtime.footprint import note_libraries
from shared.runtime.memory import bound_kernel_caches, freeze_imports, keep_freed_memory
from shared.settings import Settings

_AMPERE = 8  # the first compute capability with bfloat16 and FlashAttention


@dataclass(frozen=True)
class Runtime:
    """Where and how a model computes."""

    device: torch.device
    dtype: torch.dtype  # of activations, and of weights unless `int8`
    int8: bool  # work on many rows uses 8-bit weights
    threads: int
    settings: Settings

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def host_bound(self) -> bool:
        """Whether launching operators costs more than running them, as it does on a GPU.

        Operators are then fused, steps are captured, and prompts are prefilled together.
        """
        return self.on_gpu

    @property
    def quantizes(self) -> bool:
        """Whether decoders want the 8-bit kernels."""
        return not self.host_bound and self.settings.dtype in ("auto", "int8")

    @property
    def for_encoders(self) -> "Runtime":
        """Encoders want them too, with float32 between them."""
        return replace(self, dtype=torch.float32, int8=True) if self.quantizes else self

    @property
    def wider(self) -> "Runtime | None":
        """What replaces a float16 that overflows, unless DTYPE asks for float16."""
        if self.dtype != torch.float16 or self.settings.dtype != "auto":
            return None
        return replace(self, dtype=torch.bfloat16 if is_ampere(self.device) else torch.float32)

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else str(self.dtype).removeprefix("torch.")

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)


def is_ampere(device: torch.device) -> bool:
    """Or newer. A T4 is not."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= _AMPERE


@functools.cache
def has_amx() -> bool:
    """Linux lets a process use it only after asking, and an old kernel or a sandbox may refuse."""
    return bool(getattr(torch.cpu, "_init_amx", bool)())


def has_native_bfloat16() -> bool:
    """oneDNN's own test also says yes where it emulates bfloat16, four times slower."""
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return avx512 and (has_amx() or getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def use_threads(count: int) -> None:
    """Set how many threads torch and the 8-bit kernels use, when called from this one."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise StartupError(f"DEVICE must be auto, cpu, cuda or cuda:N, got {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise StartupError(f"DEVICE is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device("cpu")


def choose_runtime(settings: Settings, gpu_dtype: torch.dtype = torch.bfloat16) -> Runtime:
    """Call this on the thread that will run the model. `gpu_dtype` is what `auto` means there."""
    device = _choose_device(settings.device)
    threads = settings.cores
    use_threads(threads)
    freeze_imports()
    note_libraries()
    name = settings.dtype
    if device.type == "cuda":
        if name == "int8":
            raise StartupError("DTYPE=int8 is for a CPU. On a GPU, leave DTYPE at auto")
        torch.cuda.set_device(device)
        dtype = gpu_dtype if name == "auto" else getattr(torch, name)
        if dtype == torch.bfloat16 and not is_ampere(device):
            dtype = torch.float16
        return Runtime(device, dtype, False, threads, settings)
    keep_freed_memory()
    bound_kernel_caches()
    if name == "auto":
        name = "bfloat16" if has_native_bfloat16() else "int8"
    dtype = torch.float32 if name == "int8" else getattr(torch, name)
    return Runtime(device, dtype, name == "int8", threads, settings)
