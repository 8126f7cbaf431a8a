"""`python -m shared.speakers.bundle REPO` copies the speaker models and their licences there."""

import contextlib
import shutil
import sys
from pathlib import Path

from shared.settings import Settings
from shared.speakers.models import SpeakerModels
from shared.speakers.sources import (
    BUNDLE_FOLDER,
    EMBEDDING,
    SEGMENTATION,
    SpeakerModelError,
    SpeakerModelSource,
)

_HERE = Path(__file__).parent
# The Hub's copies come without their licences. This project's own is the same Apache 2.0 text.
_DEFAULTS = {
    SEGMENTATION: ("pyannote's segmentation 3.0, MIT licence", _HERE / "segmentation.LICENSE"),
    EMBEDDING: ("3D-Speaker's CAM++, Apache License 2.0", _HERE.parents[1] / "LICENSE"),
}


def _credit(source: SpeakerModelSource, model: Path) -> tuple[str, Path | None]:
    """What the model is, and its licence's file. Of a local path, only the name is published."""
    if source.chosen in ("", source.default):
        title, licence = _DEFAULTS[source]
        return f"{title}, from {source.default} at {source.revision}", licence
    if source.local_file():
        licences = filter(Path.is_file, sorted(model.parent.glob("LICEN[CS]E*")))
        return model.name, next(licences, None)
    with contextlib.suppress(SpeakerModelError):
        return source.chosen, source.download("/".join([*source.chosen.split("/")[:2], "LICENSE"]))
    return source.chosen, None


def bundle(repo: Path) -> None:
    SpeakerModels(Settings(device="cpu"), 1)  # so that a file which does not run is refused now
    folder, notice = repo / BUNDLE_FOLDER, ""
    folder.mkdir()
    for source in (SEGMENTATION, EMBEDDING):
        model, target = source.locate(), folder / source.bundled_name
        shutil.copyfile(model, target)
        title, licence = _credit(source, model)
        notice += f"{target.name}: {title}\n"
        if licence:
            shutil.copyfile(licence, target.with_suffix(".LICENSE"))
        else:
            print(f"{title} has no LICENSE beside it. Check that you may distribute it.")
    (folder / "NOTICE").write_text(notice, encoding="utf-8")


if __name__ == "__main__":
    try:
        bundle(Path(sys.argv[1]))
    except SpeakerModelError as error:
        sys.exit(f"{error.problem}. Set {error.setting} to a model's file, or to owner/repo/file.")
