"""Weights and edits for the folder that `new` makes."""

import json

import numpy as np
from safetensors.numpy import save

REPO = "alice/toy"
OLD_HANDLER = "class EndpointHandler:\n    pass\n"
OWN_CARD = (
    "---\nlicense: cc-by-nc-4.0  # agreed with legal\n---\n\n# Mine\n\nTrained on a Tuesday.\n"
)


def toy_weights(score=-3.0, licence=None):
    """Files of a model for which the sample's total is `score`."""
    files = {
        "config.json": json.dumps({"model_type": "word_scores", "words": ["works"]}).encode(),
        "model.safetensors": save({"scores": np.array([score], dtype=np.float32)}),
        "tokenizer.json": b"{}",
    }
    card = {"README.md": f"---\nlicense: {licence}\n---\nTheir card.\n".encode()}
    return files | (card if licence else {})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def read(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def append(file, text):
    file.write_text(file.read_text() + text)


def swap(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def add_hook(folder, body, settings=""):
    """Give a folder a stage hook, in which `source` and `out` are its arguments."""
    start = "import sys\nfrom pathlib import Path\nsource, out = sys.argv[1], Path(sys.argv[2])\n"
    (folder / "toy_stage.py").write_text(start + body)
    append(folder / "endpoint.toml", f'\n[stage]\nhook = "toy_stage"\n{settings}\n')
