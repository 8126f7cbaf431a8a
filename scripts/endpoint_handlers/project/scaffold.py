"""`new`: a model folder that works as it stands, for its author to change."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from endpoint_handlers.console import Failure, say
from endpoint_handlers.project.files import place
from endpoint_handlers.project.folders import list_files

TOY_TYPE, TOY_DESCRIPTION = "word_scores", "It scores a text by the words in it."

_TEMPLATE = Path(__file__).with_name("template")
_WORD_SCORES = {"bad": -2.0, "broken": -2.0, "slow": -1.0, "fast": 1.0, "good": 2.0, "works": 2.0}


def scaffold(name: str, parent: Path) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or name in ("all", "shared"):
        raise Failure(f"{name!r} cannot name a model. Use a name like my_model, in lower case.")
    folder = parent / name
    if folder.exists():
        raise Failure(f"{folder} exists already. Choose another name.")
    place(list_files(_TEMPLATE), folder)
    card = folder / "README.md"
    card.write_text(card.read_text("utf-8").replace("MODEL_NAME", name), "utf-8")

    smoke = folder / "smoke"
    smoke.mkdir()
    config = {"model_type": TOY_TYPE, "words": list(_WORD_SCORES)}
    (smoke / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    scores = np.array(list(_WORD_SCORES.values()), dtype=np.float32)
    save_file({"scores": scores}, smoke / "model.safetensors")
    say(
        f"Made {folder}, with a toy model in handler.py for you to replace. Try:\n"
        f"  endpoint-handlers smoke {name}\n  endpoint-handlers check {name}"
    )
    return folder
