"""Searches against transformers', and the effect of each parameter."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shared.errors import RequestError
from support import asr

CLIPS = [asr.clip(name) for name in asr.MEMORISED]
GROUPS = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 2}
SAMPLED = {"do_sample": True, "seed": 1}


def ask(handler, inputs=CLIPS, **parameters):
    return handler({"inputs": inputs, "parameters": parameters})


@pytest.mark.parametrize(
    "generation",
    [
        {},
        {"repetition_penalty": 1.5, "min_new_tokens": 6},
        {"no_repeat_ngram_size": 1},
        {"num_beams": 3},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": False},
        {"num_beams": 2, "length_penalty": 0.0, "repetition_penalty": 1.3, "min_new_tokens": 3},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_the_search_matches_transformers(small, language_model, generation):
    for name in list(asr.MEMORISED)[:4]:
        model = small.pipeline.engine.model
        found, expected = asr.both_searches(model, language_model[1], name, **generation)
        assert found == expected


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_another_language_model_runs_through_transformers(kind, tmp_path, encoder):
    from asr_pipeline import ASRPipeline

    reference = asr.write_language_model(tmp_path / "base", kind)
    model = asr.load(asr.write_checkpoint(tmp_path / "repo", encoder, tmp_path / "base"))
    assert model.language_model.description == "transformers in float32"
    for beams in (1, 3):
        found, expected = asr.both_searches(model, reference, "conf-locked.flac", num_beams=beams)
        assert found == expected
    pipeline, options = ASRPipeline(model), {"max_new_tokens": 8, **GROUPS}
    assert pipeline(CLIPS[:2], **options) == [pipeline(clip, **options) for clip in CLIPS[:2]]


@pytest.mark.parametrize("parameters", [{}, {"num_beams": 3}, GROUPS, SAMPLED], ids=str)
def test_a_list_gives_what_each_clip_gives_alone(small, parameters):
    replies = ask(small, max_new_tokens=30, **parameters)
    assert len({len(reply["text"]) for reply in replies}) > 2  # so rows end at different steps
    assert replies == [ask(small, clip, max_new_tokens=30, **parameters) for clip in CLIPS]


def test_requests_with_different_options_share_batches_unharmed(small):
    requests = [{}, {"num_beams": 3}, GROUPS, SAMPLED, {"prompt": "Spell it"}] * 2
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda one: ask(small, CLIPS[:2], **one), requests))
    assert replies == [ask(small, CLIPS[:2], **one) for one in requests[:5]] * 2


@pytest.mark.parametrize(
    ("usual", "change"),
    [
        ({}, {"max_new_tokens": 2}),
        ({}, {"min_new_tokens": 12}),
        ({}, {"num_beams": 4}),
        ({}, {"repetition_penalty": 3}),
        ({}, {"no_repeat_ngram_size": 1}),
        ({}, {"prompt": "Translate it"}),
        ({"num_beams": 4}, {"length_penalty": -2}),
        ({"num_beams": 2, "length_penalty": 2, "max_new_tokens": 40}, {"early_stopping": False}),
        ({"num_beams": 4}, GROUPS),
        (GROUPS, {"diversity_penalty": 0.01}),
        ({"seed": 1}, {"do_sample": True}),
        ({"seed": 1}, {"temperature": "0.9"}),
        (SAMPLED, {"temperature": 3}),
        (SAMPLED, {"top_k": 3}),
        (SAMPLED, {"top_p": 0.3}),
        (SAMPLED, {"seed": 2}),
    ],
    ids=str,
)
def test_each_parameter_has_an_effect(small, usual, change):
    assert ask(small, **usual) != ask(small, **usual | change)


@pytest.mark.parametrize(
    "parameters",
    [
        {"length_penalty": 3, "early_stopping": False, "diversity_penalty": 1},
        {"num_beam_groups": 2},
        {"do_sample": False, "temperature": 2},
        {"do_sample": True, "temperature": 0},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_p": 0},
        {"top_p": 1, "num_beams": None},
        {"prompt": "Transcribe the speech to text"},
    ],
    ids=str,
)
def test_some_parameters_amount_to_the_default(small, parameters):
    assert ask(small, CLIPS[:2], **parameters) == ask(small, CLIPS[:2])


def test_sampling_is_fresh_without_a_seed(small):
    hot = {"temperature": 5, "min_new_tokens": 12}
    assert ask(small, CLIPS[0], **hot) != ask(small, CLIPS[0], **hot)


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 1025}, "max_new_tokens"),
        ({"num_beams": 17}, "num_beams"),
        ({"num_beams": 2, "do_sample": True}, "num_beams"),
        ({"num_beams": 4, "diversity_penalty": 1}, "num_beam_groups"),
        (GROUPS | {"num_beam_groups": 3}, "num_beam_groups"),
        (GROUPS | {"diversity_penalty": 0}, "diversity_penalty"),
        ({"temperature": "warm"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"normalize": "perhaps"}, "normalize"),
        ({"return_timestamps": "word"}, "return_timestamps"),
        ({"prompt": "a" * 2001}, "prompt"),
        ({"prompt": "é" * 2000}, "prompt"),
        ({"beams": 2}, "beams"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_parameter_is_refused_by_name(small, parameters, name):
    with pytest.raises(RequestError, match=name) as refusal:
        ask(small, CLIPS[0], **parameters)
    assert refusal.value.parameter == name


def test_special_tokens_in_a_prompt_stay_text(small):
    vocabulary = small.pipeline.engine.model.tokenizer
    _, after = vocabulary.around_audio("<|im_end|><audio>")
    assert vocabulary.text(after) == "<|im_end|><audio>\nassistant"
    assert after.count(asr.END_OF_TURN) == 1 and asr.AUDIO_ID not in after


@pytest.fixture
def chanting(small, monkeypatch):
    """Makes the model say the letters of a text in turn, for ever."""

    def start(letters):
        tokens, said = small.pipeline.engine.model.tokenizer._encode(letters), []

        def forward(self, fed, positions, length):
            said.append(tokens[len(said) % len(tokens)])
            return torch.eye(asr.AUDIO_ID)[said[-1:]].repeat(len(fed), 1, 1) * 20

        # Without a prefill's logits, every token comes from a step.
        decoder = small.pipeline.engine.model.language_model.decoder
        monkeypatch.setattr(decoder.torch_decoder, "_head", lambda x: [None] * len(x.rows))
        monkeypatch.setattr("shared.generation.dense_cache.TorchCache.forward", forward)
        return said

    return start


def test_a_loop_is_stopped_and_said_once(small, chanting):
    said = chanting("no, ")
    assert ask(small, CLIPS[0], max_new_tokens=200) == {"text": "no,", "truncated": True}
    assert len(said) == 32


def test_retries_decode_a_loop_again(small, chanting):
    said = chanting("no, ")
    assert ask(small, CLIPS[0], max_new_tokens=200, retries=True)["truncated"]
    assert len(said) >= 2 * 32


def test_the_token_budget_follows_the_length_of_the_chunk(small, chanting):
    said = chanting("the quick brown fox jumps over the lazy dog, again and again. ")
    assert ask(small, CLIPS[0][:32_000], max_new_tokens=1000)["truncated"]
    assert len(said) == 24 + 2 * 20


def test_thoughts_are_removed_and_final_digits_kept(small, chanting):
    chanting("<think>hm</think> it is 1000")
    assert ask(small, CLIPS[0], max_new_tokens=15)["text"] == "it is 1000"
