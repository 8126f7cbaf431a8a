"""Where the two speaker models come from: a setting, the repo's own copy, or the Hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from shared.errors import RequestError

BUNDLE_FOLDER = "speaker_models"

_REPO_ROOT = Path(__file__).absolute().parents[2]  # not resolved: the Hub's cache is of links


class SpeakerModelError(RequestError):
    """Fails the requests that ask for speakers, and no others."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(
            f"Speakers cannot be labelled, because {problem}. Set {setting} on the endpoint to a "
            "model's file, or to owner/repo/file on the Hub",
            parameter="speakers",
        )
        self.setting, self.problem = setting, problem


@dataclass(frozen=True)
class SpeakerModelSource:
    setting: str
    bundled_name: str  # it must not contain "onnx", which the container's downloader skips
    default: str  # owner/repo/file
    revision: str

    @property
    def chosen(self) -> str:
        return os.environ.get(self.setting, "").strip()

    def local_file(self) -> Path | None:
        if not self.chosen:
            places = [_REPO_ROOT / BUNDLE_FOLDER / self.bundled_name]
        else:
            # A relative path may also count from the repo, which is not a container's own folder.
            file = Path(self.chosen).expanduser()
            places = [file, _REPO_ROOT / file]
        return next(filter(Path.is_file, places), None)

    def locate(self) -> Path:
        return self.local_file() or self.download(self.chosen or self.default)

    def download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        parts = name.split("/", 2)
        if len(parts) < 3 or name.startswith(("/", ".", "~")):
            raise SpeakerModelError(self.setting, f"{name} is not a file")
        revision = self.revision if name == self.default else None
        try:
            return Path(hf_hub_download("/".join(parts[:2]), parts[2], revision=revision))
        except Exception as error:
            problem = f"the Hub did not give {name} ({type(error).__name__})"
            raise SpeakerModelError(self.setting, problem) from error


SEGMENTATION = SpeakerModelSource(
    "SEGMENTATION_MODEL",
    "segmentation.graph",
    "onnx-community/pyannote-segmentation-3.0/onnx/model.onnx",
    "733a93b6473d019a773298e08cefa686894b1854",
)
EMBEDDING = SpeakerModelSource(
    "SPEAKER_MODEL",
    "embedding.graph",
    "csukuangfj/speaker-embedding-models/"
    "3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx",
    "0743f301363dec56491a490f6d6cbc9d67f9a3bf",
)
