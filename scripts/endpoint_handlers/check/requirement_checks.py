"""Checks of requirements.txt, which the container installs into its own environment."""

import functools
import re
from collections.abc import Iterator
from importlib.metadata import packages_distributions

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from endpoint_handlers.check import containers
from endpoint_handlers.project.folders import MANIFEST
from endpoint_handlers.project.imports import Modules
from endpoint_handlers.project.staging import Staged

NAME = "requirements.txt"

_COMMENT = re.compile(r"(?:^|\s)#(.*)")

# A speech folder works without these, but for speakers and for phrases in unspaced subtitles.
# Triton comes with a GPU's torch, and plain torch replaces it elsewhere.
_OPTIONAL_IN_SHARED = ("budoux", "kaldi_native_fbank", "scipy", "triton")
# A folder may require these for the voice detector, whether or not any code imports them.
_ALWAYS_ALLOWED = {"onnx", "onnxruntime"}

installed_modules = functools.cache(packages_distributions)


def _lines(staged: Staged) -> Iterator[tuple[str, str]]:
    """Each line's requirement, and its comment."""
    file = staged.code.get(NAME)
    for line in file.read_text("utf-8-sig", "replace").splitlines() if file else []:
        text, *comment = _COMMENT.split(line)
        if text.strip():
            yield text.strip(), "".join(comment).strip()


def _parsed(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def _in_container(staged: Staged) -> dict[Requirement, str]:
    """The requirements that apply there, with their comments."""
    return {
        requirement: comment
        for text, comment in _lines(staged)
        if (requirement := _parsed(text))
        and (not requirement.marker or requirement.marker.evaluate(containers.PLATFORM))
    }


def _provides(requirement: Requirement, module: str) -> bool:
    names = {canonicalize_name(name) for name in (module, *installed_modules().get(module, []))}
    return canonicalize_name(requirement.name).removesuffix("-gpu") in names


def match_imports(staged: Staged, modules: Modules) -> Iterator[str]:
    required = _in_container(staged)
    optional = staged.folder.manifest.get("optional_imports", [])
    reached = filter(modules.is_external, modules.reached_from("handler.py"))
    needed = {
        found.package: found.file
        for found in reached
        if not (found.package in _OPTIONAL_IN_SHARED and str(found.file).startswith("shared/"))
    }
    cuts_audio = "shared/audio/chunks.py" in modules.files_reached_from("handler.py")
    if needed.get("onnxruntime") == "shared/audio/silero.py" and not cuts_audio:
        del needed["onnxruntime"]  # reading audio uses the voice detector only where it can
    for package, file in sorted(needed.items()):
        if package not in optional and not any(_provides(each, package) for each in required):
            yield (
                f"{file} imports {package}, which {NAME} lacks. Add it there, or to "
                f"`optional_imports` in {MANIFEST} if the handler runs without it."
            )
    imported = {found.package for imports in modules.imports.values() for found in imports}
    imported |= _ALWAYS_ALLOWED
    for requirement, comment in required.items():
        if not comment and not any(_provides(requirement, module) for module in imported):
            yield (
                f"Nothing imports {requirement.name}. Remove it from {NAME}, or say on its line, "
                "after a #, what needs it."
            )


def _is_capped(requirement: Requirement) -> bool:
    return any(clause.operator not in (">=", ">") for clause in requirement.specifier)


def _replacement(requirement: Requirement) -> str | None:
    name = canonicalize_name(requirement.name)
    replaced = containers.DISRUPTIVE.get(name)
    if requirement.extras:
        replaced = containers.DISRUPTIVE_EXTRAS.get(name, replaced)
    if replaced:
        return (
            f"can replace the container's {replaced}. Move it to a requirements file of its own, "
            "and import it only if it is there."
        )
    for container, versions in containers.PINNED.items():
        if name in versions and (requirement.url or versions[name] not in requirement.specifier):
            return f"replaces {name} {versions[name]} in {container}. Allow that version."
    capped = _is_capped(requirement)
    if name in containers.UNPINNED and (capped or requirement.url):
        return f"can replace the container's {name}. Give it a lower bound only."
    first = containers.FIRST_ONNXRUNTIME_FOR_CUDA_13
    if name == "onnxruntime-gpu" and (first in requirement.specifier or not capped):
        return f"takes a build for CUDA 13, and the containers have CUDA 12. Add <{first}."
    return None


def leave_container_alone(staged: Staged, modules: Modules) -> Iterator[str]:
    for text, _ in _lines(staged):
        if _parsed(text) is None:
            yield f"`{text}` in {NAME} is not a plain requirement. Write it as name>=version."
    required = _in_container(staged)
    for requirement in required:
        if problem := _replacement(requirement):
            yield f"`{requirement}` {problem}"
    if {"onnxruntime", "onnxruntime-gpu"} <= {canonicalize_name(each.name) for each in required}:
        yield "onnxruntime and onnxruntime-gpu overwrite each other. Require only one of them."


def unbounded(staged: Staged) -> list[str]:
    """Packages that the container lacks, and whose next major version would be installed."""
    present = containers.UNPINNED.union(*containers.PINNED.values())
    return [
        requirement.name
        for requirement in _in_container(staged)
        if canonicalize_name(requirement.name) not in present
        and not (requirement.url or _is_capped(requirement))
    ]
