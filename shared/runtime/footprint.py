"""The memory that a handler takes: measured once it has loaded, and predicted from there.

`deploy` uses the same sums on an estimate of the weights, so this module does not import torch.
"""

import contextlib
import functools
import os
import re
import sys
import tomllib
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from loguru import logger

from shared.errors import StartupError
from shared.settings import CGROUP, MEBIBYTE

# Requests open at once in a busy replica. They fill its batch, so more would only wait.
BUSY_REQUESTS = 8

_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class Needs:
    """`[memory]` in endpoint.toml, as measured on a CPU. Sizes are in MiB."""

    batch: float = 0  # activations, and the freed memory that the allocator keeps
    batch_without_cache: float = 0  # in its place, for those of a folder's models that have none
    request: float = 0  # each usual one, while it is open
    largest_request: float = 0
    positions: float = 2**53  # of a usual sequence, if it stops short of the model's last
    # For `deploy`, which loads no weights:
    cache: float = 0  # the default of CACHE_MEGABYTES
    bytes_a_parameter: float = 0  # with the default DTYPE

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> "Needs":
        names = [one.name for one in fields(cls)]
        for name, value in table.items():
            if name not in names or not isinstance(value, int | float) or not value >= 0:
                raise StartupError(
                    f"[memory] in endpoint.toml takes numbers for {', '.join(names)}, "
                    f"and has {name} = {value!r}"
                )
        return cls(**table)


@dataclass(frozen=True)
class CacheShape:
    budget_bytes: int
    on_gpu: bool  # where all of it is allocated at start-up
    position_bytes: int
    slots: int
    beams: int  # of a usual request
    window: int  # an encoder's positions
    max_positions: int

    def usual_bytes(self, positions: float) -> float:
        """With a usual request in every slot, which for a small model is far under the budget."""
        slot = self.window + self.beams * min(positions, self.max_positions)
        return min(self.budget_bytes, self.slots * slot * self.position_bytes)


caches = weakref.WeakKeyDictionary[Any, CacheShape]()  # of this process, by their engines


@dataclass(frozen=True)
class Footprint:
    """In MiB of the host's memory."""

    loaded: float  # the weights and the libraries
    usual_cache: float
    cache: float
    needs: Needs
    later: float = 0  # weights that only some requests load

    @property
    def _batch(self) -> float:
        return (not self.cache and self.needs.batch_without_cache) or self.needs.batch

    def busy(self, requests: int = BUSY_REQUESTS) -> float:
        return self.loaded + self.usual_cache + self._batch + requests * self.needs.request

    def most(self, requests: int = 1) -> float:
        """With a full cache, and one of the requests as large as is allowed."""
        rest = self.cache - self.usual_cache + self.later + self.needs.largest_request
        return self.busy(requests) + rest


reported: Footprint | None = None  # by the last handler to start


def _resident_megabytes(process: Path) -> float:
    """With its children's, since vLLM's engine is one."""
    found = re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())
    total = int(found[1]) / 1024 if found else 0
    for listed in process.glob("task/*/children"):
        with contextlib.suppress(OSError):  # it has just ended
            children = (process.with_name(child) for child in listed.read_text().split())
            total += sum(map(_resident_megabytes, children))
    return total


@functools.cache
def note_libraries() -> float:
    """The MiB that were in use at the first call, which comes before any weights are loaded."""
    return _resident_megabytes(_PROCESS) if _PROCESS.exists() else 0


def memory_limit(cgroup: Path = CGROUP) -> float:
    """The MiB that this container may use, which can be far fewer than the host has."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limit = min(limit, int((cgroup / name).read_text()))
    return limit / MEBIBYTE


def _report_gpu() -> None:
    if not ((torch := sys.modules.get("torch")) and torch.cuda.is_initialized()):
        return
    free, total = (size // MEBIBYTE for size in torch.cuda.mem_get_info())
    cache = sum(shape.budget_bytes for shape in caches.values() if shape.on_gpu) // MEBIBYTE
    parts = f"The weights and their work take {total - free - cache:,} MiB"
    parts += f", and the KV cache {cache:,}" * bool(cache)
    logger.info("GPU memory: {}. That leaves {:,} of {:,} MiB", parts, free, total)
    if (count := torch.cuda.device_count()) > 1:
        logger.warning("There are {} GPUs, and a handler uses one. The others stay idle", count)


def report_memory(handler_file: str, later_bytes: int = 0) -> None:
    """Call this at the end of a handler's `__init__`, with its `__file__`.

    `later_bytes` are weights that only some requests load.
    """
    global reported
    manifest = Path(os.path.abspath(handler_file)).with_name("endpoint.toml")
    if not _PROCESS.exists():  # endpoints run on Linux
        return
    table = (
        tomllib.loads(manifest.read_text("utf-8")).get("memory", {}) if manifest.exists() else {}
    )
    needs, shapes = Needs.of(table), [shape for shape in caches.values() if not shape.on_gpu]
    found = reported = Footprint(
        loaded=_resident_megabytes(_PROCESS),
        usual_cache=sum(shape.usual_bytes(needs.positions) for shape in shapes) / MEBIBYTE,
        cache=sum(shape.budget_bytes for shape in shapes) / MEBIBYTE,
        needs=needs,
        later=later_bytes / MEBIBYTE,
    )
    said = f"{found.loaded:,.0f} MiB are in use"
    if (weights := found.loaded - note_libraries()) >= 1:
        said += f", of which the model took {weights:,.0f}"
    said += f". The KV cache may take {found.cache:,.0f} more" * bool(found.cache)
    if table:
        said += f". Under load, expect up to {found.busy():,.0f} MiB"
        said += f". For one request at a time, the limits allow {found.most():,.0f} MiB"
    else:
        said += ". Requests take more, which [memory] in endpoint.toml can declare"
    logger.info("Memory: {}", said)
    _report_gpu()
    if found.busy() > (limit := memory_limit()):
        advice = ", or lower CACHE_MEGABYTES" * bool(found.cache)
        logger.warning(
            "This machine has {:,.0f} MiB, so it may run out under load. Choose a larger one{}",
            *(limit, advice),
        )


def report_queue(requests: int, body_megabytes: int) -> None:
    """The server's limits, which a handler does not know."""
    if reported and reported.needs.request:
        logger.info(
            "With all {} requests open (MAX_QUEUE_REQUESTS) and {:,} MiB of bodies "
            "(MAX_QUEUE_MB), the limits allow {:,.0f} MiB of memory",
            *(requests, body_megabytes, reported.most(requests) + body_megabytes),
        )
