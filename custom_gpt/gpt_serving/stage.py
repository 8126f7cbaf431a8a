"""The staging hook: write a checkpoint as safetensors, a config and a tokenizer."""

import dataclasses
import sys
from pathlib import Path

from safetensors.torch import save_file

from gpt_serving.checkpoint import GPTCheckpoint
from gpt_serving.config import MODEL_TYPE
from gpt_serving.tokenizer import load_tokenizer
from shared.checkpoints.json_files import write_json
from shared.errors import StartupError
from shared.finetunes.preparing import loadable


def convert(source: str, out: Path) -> None:
    checkpoint = GPTCheckpoint(loadable(source, "gpt"))
    load_tokenizer(checkpoint).save(out)
    save_file(checkpoint.state_dict(), out / "model.safetensors", {"format": "pt"})
    config = {"model_type": MODEL_TYPE, **dataclasses.asdict(checkpoint.config)}
    config["hidden_size"] = config.pop("n_embd")
    write_json(out / "config.json", config)


if __name__ == "__main__":
    try:
        convert(sys.argv[1], Path(sys.argv[2]))
    except (OSError, StartupError) as error:
        sys.exit(str(error))
