import shutil

import pytest
import torch

from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.staging import stage_code
from shared.kernels.native import build, library
from shared.kernels.native.matrix import Matrix
from support.handlers import ROOT


@pytest.fixture
def no_cache(tmp_path, monkeypatch):
    def clear(compiler):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(build, "_compiler", lambda: [compiler])
        library._load.cache_clear()

    yield clear
    library._load.cache_clear()


def assert_multiplies():
    assert Matrix((torch.eye(3), None), 64)(torch.ones(3)).tolist() == pytest.approx(
        [1] * 3, abs=0.02
    )


def test_a_staged_repo_needs_no_compiler_until_a_kernel_is_edited(tmp_path, no_cache, monkeypatch):
    native = stage_code(Folder.read(ROOT / "custom_gpt"), tmp_path).path / "shared/kernels/native"
    no_cache("false")
    monkeypatch.setattr(build, "_SOURCES", native)
    assert {*map(build.library_file, build.INSTRUCTION_SETS)} == {*native.glob("*.so")}
    assert_multiplies()
    with (native / "simd.h").open("a") as header:
        header.write("\n")
    with pytest.raises(OSError, match="the compiler failed"):
        build.library_file("avx2")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs the system's compiler")
def test_a_checkout_without_zig_uses_the_systems_compiler(no_cache):
    no_cache("cc")
    assert_multiplies()
