"""A handler gets the routes of the members that it has, and no others."""

from types import SimpleNamespace

import pytest

from shared.serving.app import create_app
from shared.serving.settings import ServerSettings
from support.stand_ins import Transcriber, Writer

CHAT = "/v1/chat/completions"
OPTIONAL = {"/playground", "/v1/completions", CHAT, "/tokenize", "/v1/audio/transcriptions"}
TOKENIZER = SimpleNamespace(max_model_len=8, eos_token=None, tokenize=list, detokenize=str)


class Plain:
    def __call__(self, data):
        return {}


@pytest.mark.parametrize(
    ("kind", "members", "expected"),
    [
        (Plain, {}, set()),
        (Plain, {"pipeline": print, "tokenizer": print}, set()),  # as around transformers' own
        (Plain, {"splits_sentences": False}, set()),
        (Plain, {"splits_sentences": True}, {"/playground"}),
        (Plain, {"chat": print, "chat_defaults": {}}, {"/playground", CHAT}),
        (Plain, {"chat": print, "chat_defaults": None}, {CHAT}),
        (Writer, {"tokenizer": print}, {"/playground", "/v1/completions"}),
        (Writer, {"tokenizer": TOKENIZER}, {"/playground", "/v1/completions", "/tokenize"}),
        (Transcriber, {}, {"/playground", "/v1/audio/transcriptions"}),
    ],
)
def test_routes_follow_the_members(kind, members, expected):
    handler = kind()
    vars(handler).update(members)
    app = create_app(handler, "toy", ServerSettings())
    assert {route.path for route in app.routes} & OPTIONAL == expected
