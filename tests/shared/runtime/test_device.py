import os

import pytest
import torch

from shared.errors import StartupError
from shared.runtime import device
from shared.settings import Settings, cpu_quota


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("native", "precision"), [(True, "bfloat16"), (False, "int8")])
def test_auto_follows_native_bfloat16(monkeypatch, native, precision):
    monkeypatch.setattr(device, "has_native_bfloat16", lambda: native)
    assert device.choose_runtime(Settings(device="cpu")).precision == precision


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float16), ((8, 9), torch.bfloat16)]
)
def test_a_gpu_without_bfloat16_uses_float16(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert device.choose_runtime(Settings(device="cuda")).dtype == dtype


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_stops_start_up(name):
    with pytest.raises(StartupError, match="DEVICE"):
        device.choose_runtime(Settings(device=name))
