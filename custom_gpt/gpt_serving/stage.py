"""The staging hook: write a checkpoint as safetensors, a config and a tokenizer."""

import dataclasses
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file

from gpt_serving.chat import load_prompter
from gpt_serving.config import MODEL_TYPE
from gpt_serving.llama_checkpoint import LlamaCheckpoint
from gpt_serving.options import GenerationLimits
from gpt_serving.tokenizer import load_tokenizer
from gpt_serving.weights import open_checkpoint
from shared.checkpoints.json_files import read_json, write_json
from shared.checkpoints.tokenizer_files import CHAT_TEMPLATE_FILES, named_tokens, read_chat_template
from shared.checkpoints.writing import in_shards, save_model
from shared.errors import StartupError
from shared.finetunes.preparing import loadable

_GENERATION = "generation_config.json"
_LLAMA_FILES = (
    *("config.json", _GENERATION, "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", *CHAT_TEMPLATE_FILES),
)


def convert(source: str, out: Path) -> None:
    checkpoint = open_checkpoint(loadable(source, "gpt"))
    tokenizer, folder = load_tokenizer(checkpoint), checkpoint.folder
    chats = load_prompter(folder, tokenizer, GenerationLimits())  # which checks the template
    if isinstance(checkpoint, LlamaCheckpoint):
        checkpoint.check(tokenizer.size)
        save_model(in_shards(checkpoint.stored), out)  # in their own precision
        return _copy(folder, _LLAMA_FILES, out)
    tokenizer.save(out)
    if chats:
        settings = read_json(out / "tokenizer_config.json") | named_tokens(folder)
        settings["chat_template"] = read_chat_template(folder)
        write_json(out / "tokenizer_config.json", settings)
        _copy(folder, [_GENERATION], out)
    save_file(checkpoint.state_dict(), out / "model.safetensors", {"format": "pt"})
    config = {"model_type": MODEL_TYPE, **dataclasses.asdict(checkpoint.config)}
    config["hidden_size"] = config.pop("n_embd")
    write_json(out / "config.json", config)


def _copy(folder: Path, names: Iterable[str], out: Path) -> None:
    for name in names:
        if (folder / name).is_file():
            shutil.copyfile(folder / name, out / name)


if __name__ == "__main__":
    try:
        convert(sys.argv[1], Path(sys.argv[2]))
    except (OSError, StartupError) as error:
        sys.exit(str(error))
