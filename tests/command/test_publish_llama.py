"""A chat model is published with all that it needs, from a folder and from the Hub."""

import pytest

from support import llama
from support.gpt import ask
from support.handlers import ROOT


@pytest.mark.long
@pytest.mark.parametrize("on_the_hub", [False, True])
def test_a_published_llama_chats_as_its_source_does(cli, hub, tmp_path, on_the_hub):
    source, published = tmp_path / "source", tmp_path / "published"
    llama.write(source, "qwen3")
    hub.push("lab/chat", {file.name: file.read_bytes() for file in source.iterdir()})
    weights = "lab/chat" if on_the_hub else source
    cli("publish", ROOT / "custom_gpt", "--repo", "alice/chat", "--weights", weights)
    files = hub.files("alice/chat")
    assert {"generation_config.json", "shared/models/llama_weights.py"} <= files.keys()
    published.mkdir()
    for name in (name for name in files if "/" not in name):
        (published / name).write_bytes(files[name])
    request = llama.GREEDY | {"max_new_tokens": 8}
    replies = [ask(llama.start(one), llama.CONVERSATION, **request) for one in (source, published)]
    assert replies[0] == replies[1]
