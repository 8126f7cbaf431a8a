"""Load the build that suits this processor. The structures here mirror those of the C headers."""

import ctypes
import enum
import functools
import sys
from ctypes import c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from shared.errors import StartupError
from shared.kernels.native.build import library_file
from shared.runtime.device import Runtime, has_amx

_thread_count = torch.get_num_threads


class Before(enum.IntEnum):
    """What is done to a row on its way into a matrix."""

    AS_IS, LAYER_NORM, RMS_NORM, GELU, GELU_TANH, SWIGLU = range(6)


class Operator(enum.IntEnum):
    MULTIPLY, NORMALIZE, CACHED_ATTENTION, CROSS_ATTENTION, PACKED_ATTENTION = range(5)


class Buffer(enum.IntEnum):
    INPUT, OUTPUT, QUERIES, SCRATCH = range(4)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class MatrixStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "outputs inputs block"), (c_void_p, "panels balance bias mean_row")
    )


class CallStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "kind source target before adds width heads kv_heads head_dim cache_index"),
        (c_float, "epsilon scale"),
        (c_void_p, "matrix gains rotary"),
    )


class InputsStruct(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p * len(Buffer), "buffers"),
        (c_int64 * len(Buffer), "strides"),
        (c_int32, "rows in_blocks longest sequences tokens beams"),
        (c_void_p, "starts cache"),
        (c_int64, "cache_stride capacity"),
        (c_void_p, "ancestry"),
        (ctypes.POINTER(c_void_p), "cross"),
        (ctypes.POINTER(c_int32), "windows"),
        (ctypes.POINTER(c_void_p), "watched"),
    )


def instruction_set() -> str | None:
    """As torch sees the processor, so ATEN_CPU_CAPABILITY=avx2 holds for both."""
    name = torch.backends.cpu.get_cpu_capability().lower()
    if sys.platform != "linux" or name not in ("avx2", "avx512"):
        return None
    vnni = name == "avx512" and getattr(torch.cpu, "_is_vnni_supported", bool)()
    if vnni and has_amx():
        return "amx"
    return "avx512_vnni" if vnni else name


@functools.cache
def _load(name: str | None) -> ctypes.CDLL:
    if name is None:
        raise OSError("they need Linux, and an x86 processor with AVX2")
    loaded, openmp = ctypes.CDLL(str(library_file(name))), ctypes.CDLL(torch._C.__file__)
    loaded.use_openmp(openmp.GOMP_parallel, openmp.omp_get_thread_num, openmp.omp_get_num_threads)
    loaded.matrix_bytes.restype = loaded.head_bytes.restype = c_size_t
    return loaded


def library() -> ctypes.CDLL:
    return _load(instruction_set())


def has_kernels(runtime: Runtime) -> bool:
    """Whether the runtime wants them and they load. If not, torch does their work."""
    if not runtime.quantizes:
        return False
    try:
        library()
    except (OSError, AttributeError) as error:
        if runtime.settings.dtype == "int8" and instruction_set():
            raise StartupError(f"DTYPE=int8 needs the 8-bit kernels: {error}") from error
        _warn_once(str(error))
        return False
    return True


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("Running without the 8-bit kernels, so torch does their work: {}", reason)


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> c_void_p:
    """The caller must keep the tensor alive for as long as a kernel may use this."""
    if tensor is None:
        return c_void_p()
    if tensor.dtype != dtype or not tensor.is_contiguous() or not tensor.is_cpu:
        raise TypeError(f"A kernel needs a contiguous {dtype} tensor on the CPU")
    return c_void_p(tensor.data_ptr())


def call(kernel: Any, *arguments: Any) -> None:
    """Run on torch's threads. Other Python threads go on meanwhile."""
    if kernel(*arguments, _thread_count()):
        raise MemoryError("There is no working memory left for the model")
