"""Compile the kernels, once for each instruction set.

An endpoint may have no compiler, so staging runs this module, which puts every build in the repo.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from shared.scratch import scratch_folder

_SOURCES = Path(__file__).parent
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_VNNI = (*_AVX512, "-mavx512vnni")
INSTRUCTION_SETS = {
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_vnni": _VNNI,
    "amx": (*_VNNI, "-DWITH_AMX"),
}
# With no libc linked, one build loads on any Linux.
_FLAGS = (
    *("-O2", "-s", "-shared", "-fPIC", "-nostdlib", "-fvisibility=hidden", "-fno-stack-protector"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
)


def _compiler() -> list[str]:
    """The command installs Zig's, which builds for Linux on x86 from any machine."""
    if importlib.util.find_spec("ziglang") is None:
        return ["cc"]
    return [sys.executable, "-m", "ziglang", "cc", "--target=x86_64-linux-none", "-ffreestanding"]


def _file_name(instruction_set: str) -> str:
    """It changes with the source, so an edited kernel never meets an old build."""
    sources = [file.read_text("utf-8") for file in sorted(_SOURCES.glob("*.[ch]"))]
    recipe = repr([sources, _FLAGS, INSTRUCTION_SETS[instruction_set]])
    return f"{instruction_set}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}.so"


def library_file(instruction_set: str) -> Path:
    """The build that was staged, or else one in the user's cache, which is made on first use."""
    name = _file_name(instruction_set)
    if (staged := _SOURCES / name).exists():
        return staged
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "endpoint-handlers")
    compiler = _compiler()
    file = cache / ("kernels-zig" if "ziglang" in compiler else "kernels") / name
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder("draft-", file.parent) as scratch:
            draft = scratch / name
            options = [*_FLAGS, *INSTRUCTION_SETS[instruction_set], "kernels.c", "-o", str(draft)]
            done = subprocess.run(
                [*compiler, *options], cwd=_SOURCES, capture_output=True, text=True
            )
            if done.returncode:
                raise OSError(f"the compiler failed: {done.stderr}")
            draft.replace(file)
    return file


if __name__ == "__main__":
    for built in map(library_file, INSTRUCTION_SETS):
        if built.parent != _SOURCES:
            shutil.copyfile(built, _SOURCES / built.name)
