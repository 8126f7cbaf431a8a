"""What start-up says of memory. tests/command/test_memory.py holds that to a real load."""

import weakref

import pytest
import torch
from loguru import logger

from shared.errors import StartupError
from shared.runtime import footprint
from shared.runtime.footprint import CacheShape, memory_limit, report_memory
from shared.settings import MEBIBYTE


@pytest.fixture
def report(tmp_path, monkeypatch):
    """The log of a handler that has 500 MiB in use, beside this [memory] table."""
    monkeypatch.setattr(footprint, "caches", weakref.WeakKeyDictionary())
    monkeypatch.setattr(footprint, "reported", None)
    monkeypatch.setattr(footprint, "_resident_megabytes", lambda process: 500)
    monkeypatch.setattr(footprint, "note_libraries", lambda: 300)
    monkeypatch.setattr(footprint, "memory_limit", lambda: 1000)

    def run(table, later_bytes=0):
        (tmp_path / "endpoint.toml").write_text(f"[memory]\n{table}")
        lines = []
        sink = logger.add(lines.append, format="{level} {message}")
        try:
            report_memory(str(tmp_path / "handler.py"), later_bytes)
            footprint.report_queue(100, 50)
        finally:
            logger.remove(sink)
        return "".join(lines)

    return run


def cache(*, on_gpu):
    """Of 1,000 MiB, in which a position takes 1."""
    sizes = {"slots": 2, "beams": 3, "window": 20, "max_positions": 100}
    return CacheShape(1000 * MEBIBYTE, on_gpu, MEBIBYTE, **sizes)


def test_the_sums_follow_the_cache_and_the_folders_needs(report):
    table = "batch = 100\nbatch_without_cache = 200\nrequest = 10\nlargest_request = 7\n"
    log = report(table)
    assert "500 MiB are in use, of which the model took 200. Under load, expect up to 780" in log
    assert "WARNING" not in log

    footprint.caches[report] = cache(on_gpu=False)
    assert "expect up to 780 MiB" in report(table + "positions = 10")
    log = report(table, 3 * MEBIBYTE)
    assert "may take 1,000 more. Under load, expect up to 1,320 MiB" in log
    assert "limits allow 1,620 MiB" in log and "limits allow 2,660 MiB" in log
    assert "WARNING This machine has 1,000 MiB" in log


def test_a_handler_that_declares_nothing_is_promised_nothing(report):
    log = report("")
    assert "500 MiB are in use" in log and "expect" not in log and "allow" not in log
    for table in ("requests = 1", 'batch = "1 GB"', "batch = -1"):
        with pytest.raises(StartupError, match="takes numbers for batch"):
            report(table)


def test_a_gpus_cache_is_counted_on_the_card_and_idle_cards_are_named(report, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (400 * MEBIBYTE, 3000 * MEBIBYTE))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    footprint.caches[report] = cache(on_gpu=True)
    log = report("batch = 100")
    assert "take 1,600 MiB, and the KV cache 1,000. That leaves 400 of 3,000" in log
    assert "expect up to 600 MiB" in log and "There are 4 GPUs" in log


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_comes_before_the_hosts(tmp_path, name):
    host = memory_limit(tmp_path)
    (tmp_path / "memory").mkdir()
    for stated, limit in (("max", host), (2**62, host), (64 * MEBIBYTE, 64)):
        (tmp_path / name).write_text(f"{stated}\n")
        assert memory_limit(tmp_path) == limit
