"""Allocator settings. They hold for the whole process, so they wait until a model is loaded."""

import ctypes
import functools
import gc
import os
import platform

from shared.settings import MEBIBYTE

# From glibc's malloc.h.
_TOP_PAD, _MMAP_THRESHOLD = -2, -3


def expand_gpu_segments() -> None:
    """Takes effect only before CUDA starts, which choosing a GPU makes it do."""
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Otherwise glibc returns each layer's activations to the kernel, and faults them in again."""
    if libc := _glibc():
        libc.mallopt(_TOP_PAD, 64 * MEBIBYTE)  # a thread's whole heap, so none is unmapped
        libc.mallopt(_MMAP_THRESHOLD, 32 * MEBIBYTE)  # the most that it accepts


def return_freed_memory() -> None:
    """Tensors of changing sizes leave holes in the heap, which would add up over a long run."""
    if libc := _glibc():
        libc.malloc_trim(0)


def bound_kernel_caches() -> None:
    """oneDNN keeps a kernel for each shape that it meets. The usual 1,024 take half a gigabyte."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


@functools.cache
def freeze_imports() -> None:
    """A full collection stops every thread, and torch alone gives it a million objects to visit."""
    gc.freeze()
