from hypothesis import given
from hypothesis import strategies as st

from shared.generation.stopping import Continuation, Stopping, StopStrings

END = 256


def decode_bytes(tokens):
    return bytes(token for token in tokens if token != END).decode(errors="replace")


def run(rule, tokens, decode=decode_bytes, prompt=()):
    continuation, pieces = Continuation(rule, decode, prompt), []
    for token in tokens:
        pieces.append(continuation.push(token))
        if continuation.finish_reason:
            break
    assert "".join(pieces) == continuation.text
    return continuation, pieces


@given(st.text("aé語😀 ", max_size=3), st.text("aé語😀 ", min_size=1))
def test_each_character_comes_whole_as_soon_as_it_is_complete(prompt, text):
    tokens = text.encode()
    continuation, pieces = run(Stopping(len(tokens)), tokens, prompt=prompt.encode())
    assert [piece for piece in pieces if piece] == list(text)
    assert continuation.finish_reason == "length"


@given(st.lists(st.sampled_from([*"a語😀".encode(), 0xFF, END]), min_size=1))
def test_broken_bytes_and_skipped_tokens_give_what_decoding_at_once_gives(tokens):
    assert run(Stopping(len(tokens)), tokens)[0].text == decode_bytes(tokens)


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_string_however_it_is_cut(parts, strings):
    whole = expected = "".join(parts)
    for end in range(len(whole), 0, -1):
        if lengths := [len(stop) for stop in strings if whole[:end].endswith(stop)]:
            expected = whole[: end - max(lengths)]
    stops, shown = StopStrings(strings), ""
    for part in parts:
        shown += "" if stops.found else stops.push(part)
    assert shown + stops.held == expected
    assert stops.found == (expected != whole)


def test_a_false_start_of_a_stop_string_is_released():
    continuation, pieces = run(Stopping(5, strings=["END"]), b"ENxEN")
    assert pieces == ["", "", "ENx", "", "EN"]
    assert continuation.finish_reason == "length"


def test_a_stop_string_on_the_last_token_is_still_left_out():
    continuation, _ = run(Stopping(3, strings=["bc"]), b"abc")
    assert (continuation.text, continuation.finish_reason) == ("a", "stop_sequence")


def test_a_stop_token_counts_but_adds_no_text():
    continuation, _ = run(Stopping(9, tokens={ord(".")}), b"ab.cd")
    assert (continuation.text, continuation.finish_reason) == ("ab", "eos_token")
    assert len(continuation.tokens) == 3


def test_a_leading_space_survives_a_tokenizer_that_strips_it():
    def decode(tokens):
        return decode_bytes(tokens).removeprefix(" ")

    assert run(Stopping(4), b" b c", decode, prompt=b"a")[0].text == " b c"


def test_a_prompt_may_end_inside_a_character():
    tokens = "a語b".encode()
    assert run(Stopping(2), tokens[3:], prompt=tokens[:3])[0].text == "語b"
