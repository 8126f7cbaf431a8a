"""The windowed reader and writer give what the json module gives."""

import base64
import io
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shared.audio.inputs import AudioLimits, is_clip_list, read_audio
from shared.errors import RequestError, TooLargeError
from shared.serving import json_reader, json_writer
from shared.serving.audio_reader import AudioReader
from shared.serving.json_reader import JsonLimits, JsonReader, read_json_body

TEXTS = st.lists(st.sampled_from([*'a ,:[]{}"\\/\nué語😀', "\ud83d", "\ude00"]), max_size=90).map(
    "".join
)
SCALARS = st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats() | TEXTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=12) | st.dictionaries(TEXTS, inner, max_size=4)
)
STYLES = st.fixed_dictionaries(
    {"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 9])}
)


def read(body, reader=JsonReader, **limits):
    """Through windows so small that every kind of value meets an edge."""
    with mock.patch.multiple(json_reader, _WINDOW=32, _SMALL_BODY=0):
        return read_json_body(io.BytesIO(body), JsonLimits(**limits), reader)


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except ValueError:
        return "refused"


@settings(max_examples=150)
@given(VALUES, STYLES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example(["a" * n + "😀" * 20 for n in range(12)], {}, "utf-8")
def test_the_reader_agrees_on_valid_json(value, style, encoding):
    body = json.dumps({"inputs": value}, **style).encode(encoding, "surrogatepass")
    assert repr(read(body)) == repr(json.loads(body))


@settings(max_examples=200)
@given(VALUES, st.integers(1, 300), st.integers(0, 2), st.text('[]{},:"\\u0-e. \x01', max_size=2))
@example([1, 2], 8, 1, "")
@example([1, 2], 11, 1, "")
def test_the_reader_agrees_on_damaged_json(value, place, removed, added):
    text = json.dumps({"a": value})
    place = 1 + place % len(text)
    body = (text[:place] + added + text[place + removed :]).encode()
    assert outcome(read, body) == outcome(json.loads, body)


@pytest.mark.parametrize(
    ("value", "limits", "message"),
    [
        ([[]] * 9, {"containers": 10}, "10 lists and objects"),
        (dict.fromkeys(range(11)), {"containers": 10}, "10 keys in one object"),
        ([0] * 30_000, {"megabytes": 1}, "1 MiB"),
        (["ab"] * 20_000, {"megabytes": 1}, "1 MiB"),
        ("a" * 300_000 + "😀", {"megabytes": 1}, "1 MiB"),
    ],
    ids=["lists", "keys", "numbers", "strings", "one wide character"],
)
def test_each_limit_is_named(value, limits, message):
    with pytest.raises(TooLargeError, match=message):
        read(json.dumps({"inputs": value}).encode(), **limits)


def test_brackets_in_a_string_are_not_counted():
    data = {"inputs": ["[{" * 100, []]}
    assert read(json.dumps(data).encode(), containers=3) == data


NUMBERS = st.floats(-1, 1) | st.integers(-9, 9)
ARRAYS = st.integers(0, 40).flatmap(
    lambda size: (
        st.lists(NUMBERS, min_size=size, max_size=size)
        | st.lists(st.lists(NUMBERS, min_size=size % 4, max_size=size % 4), max_size=30)
        | st.lists(st.lists(NUMBERS, min_size=size, max_size=size), max_size=2)
    )
)
ODD_ARRAYS = st.lists(NUMBERS | st.none() | st.just("x") | st.lists(NUMBERS), max_size=4)
CLIPS = ARRAYS | ODD_ARRAYS
CLIPS |= st.builds(
    lambda key, array: {key: array, "sampling_rate": 16_000, "tags": [["a"]]},
    st.sampled_from(["raw", "array"]),
    CLIPS,
)


@settings(max_examples=150)
@given(CLIPS | st.lists(CLIPS, max_size=3), STYLES)
def test_sample_arrays_give_the_audio_that_lists_give(inputs, style):
    def heard(load):
        inputs = load(body)["inputs"]
        clips = read_audio(inputs, AudioLimits())
        return is_clip_list(inputs), [clip.samples().tolist() for clip in clips]

    body = json.dumps({"inputs": inputs}, **style).encode()
    assert outcome(heard, lambda body: read(body, AudioReader)) == outcome(heard, json.loads)


@given(st.binary(max_size=200), st.sampled_from(["", "data:audio/wav;base64,"]), st.booleans())
def test_base64_audio_is_decoded_as_it_is_read(content, prefix, wrapped):
    text = prefix + (base64.encodebytes if wrapped else base64.b64encode)(content).decode()
    body = json.dumps({"inputs": [{"bytes": text, "path": "a"}, text]}).encode()
    assert read(body, AudioReader)["inputs"] == [{"bytes": content, "path": "a"}, content]


def test_frames_count_as_one_array_and_take_no_part_of_the_memory_limit():
    body = json.dumps({"inputs": {"raw": [[0.5, 1]] * 30_000}}).encode()
    frames = read(body, AudioReader, containers=3, megabytes=1)["inputs"]["raw"]
    assert (frames.shape, frames.dtype) == ((30_000, 2), np.float32)
    with pytest.raises(RequestError, match="empty"):
        read(b'{"inputs": {"raw": [[], []]}}', AudioReader)


def lazy(value):
    if isinstance(value, dict):
        return {name: lazy(member) for name, member in value.items()}
    return map(lazy, value) if isinstance(value, list) else value


@given(VALUES | st.dictionaries(st.integers() | st.none(), VALUES), st.booleans())
def test_the_writer_agrees(value, as_iterators):
    def write(encoder):
        pieces = json_writer.json_pieces(lazy(value) if as_iterators else value, encoder)
        return b"".join(json_writer.chunks(pieces))

    with mock.patch.multiple(json_writer, _CHUNK=20, _LONG_STRING=5, _LONG_LIST=2):
        for encoder in (json_writer.BODY, json_writer.EVENT):
            whole = outcome(lambda encoder: encoder.encode(value).encode(), encoder)
            assert outcome(write, encoder) == whole
