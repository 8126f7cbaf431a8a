"""Write a checkpoint as safetensors, config and tokenizer: the staging hook."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from safetensors.torch import save_file

from gpt_serving.checkpoint import GPTCheckpoint
from gpt_serving.config import MODEL_TYPE
from gpt_serving.tokenizer import load_tokenizer
from shared.errors import StartupError
from shared.finetunes.preparing import loadable


def convert(source: str, out: Path) -> None:
    checkpoint = GPTCheckpoint(loadable(source, "gpt"))
    load_tokenizer(checkpoint).save(out)
    save_file(checkpoint.state_dict(), out / "model.safetensors", {"format": "pt"})
    config = {"model_type": MODEL_TYPE, **dataclasses.asdict(checkpoint.config)}
    config["hidden_size"] = config.pop("n_embd")
    (out / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a checkpoint file, a folder or a Hub id")
    parser.add_argument("out", type=Path)
    parser.add_argument("--bundle", action="store_true", help="no effect: there is no base model")
    arguments = parser.parse_args()
    try:
        convert(arguments.source, arguments.out)
    except (OSError, StartupError) as error:
        sys.exit(str(error))
