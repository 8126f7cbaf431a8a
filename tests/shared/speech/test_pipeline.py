"""The pipeline's decisions, over an engine whose answers the test writes."""

import itertools
from concurrent.futures import CancelledError, Future
from dataclasses import replace

import numpy as np
import pytest

from shared import cancellation
from shared.audio.inputs import AudioLimits
from shared.errors import RequestError
from shared.options import Parameters
from shared.speech import quality
from shared.speech.engine import (
    Abilities,
    Align,
    Decode,
    Decoding,
    Detect,
    Passage,
    SpeechOptions,
    TokenScore,
    Word,
)
from shared.speech.family import Family, Outcome
from shared.speech.parameters import read_speech_options
from shared.speech.pipeline import SpeechPipeline
from shared.speech.segments import Segment
from shared.speech.whisper.gaps import is_miscounted
from shared.speech.whisper.languages import choose_languages
from support.audio import ENGLISH, joined, samples, silence
from support.recordings import muxed

SHORT = samples("en-conf-onlyperson")
LONG = joined(list(ENGLISH) * 2, 0.5)[0]  # one chunk, of 25 seconds


def said(text, finished=True, score=-0.2, end=None, **more):
    passage = Passage(text, tuple(text.encode()[::4]), score, None if end is None else 0.0, end)
    return Decoding((passage,), finished, score, **more)


def plenty(task):
    """Text of an ordinary length that names the chunk's start."""
    filler = np.random.default_rng(task.chunk.start).bytes(round(task.chunk.seconds * 7)).hex()
    return said(f" {task.chunk.offset:.0f}:{filler}", language="en")


class Scripted:
    """As our own engines do, it gets each task as soon as that is known."""

    abilities = Abilities(3, segment_times=True, languages=frozenset({"en", "fr"}), continuous=True)
    alive = True

    def __init__(self, *answers):
        self.answers, self.waves = list(answers), []

    def submit(self, tasks, owner):
        self.waves.append(tasks)
        futures = [Future() for _ in tasks]
        cancellation.watch(futures)
        for task, future in zip(tasks, futures, strict=True):
            if not future.cancelled():
                future.set_result(self.answers.pop(0) if self.answers else plenty(task))
        return futures

    @property
    def tasks(self):
        return [task for wave in self.waves for task in wave]


class InWaves(Scripted):
    """As a user's engine does by default."""

    abilities = replace(Scripted.abilities, continuous=False)


def run(engine, audio, **options):
    return SpeechPipeline(engine, AudioLimits()).start(audio, SpeechOptions(**options)).result()[0]


def test_a_loop_is_retried_hotter_with_seeds_that_repeat():
    loop = said(" again" * 60, finished=False)
    engines = [Scripted(loop, loop, said(" Fine.")) for _ in range(2)]
    for engine in engines:
        transcript = run(engine, SHORT, max_new_tokens=90)
        assert (transcript.text, transcript.truncated) == ("Fine.", False)
        assert transcript.segments[0].temperature == 0.4
    first, second = ([task.options for task in engine.tasks] for engine in engines)
    assert first == second
    assert len({options.seed for options in first}) == 3


def test_low_confidence_keeps_the_likeliest_try():
    engine = Scripted(said(" A.", score=-1.5), said(" B.", score=-1.2), said(" C.", score=-2))
    assert run(engine, SHORT).text == "B."
    assert run(Scripted(said(" A.", score=-1.5)), SHORT, retries=False).text == "A."


def test_a_translation_is_retried_for_a_loop_but_not_for_low_confidence():
    loop = said(" again" * 60, finished=False)
    engine = Scripted(loop, said(" A.", score=-1.2), said(" B.", score=-0.1))
    engine.abilities = replace(engine.abilities, translation=True)
    assert run(engine, SHORT, max_new_tokens=90, translate=True).text == "A."


@pytest.mark.parametrize(
    "text",
    [
        " วันนี้อากาศดีมากฉันจึงไปเดินเล่นที่สวนสาธารณะกับเพื่อนแล้วก็ดื่มกาแฟด้วยกัน หลังจากนั้นพวกเราก็ไปกินข้าวที่ร้านอาหารใกล้บ้านและคุยกันเรื่องการเดินทางในวันหยุดที่กำลังจะมาถึง เพื่อนของฉันบอกว่าอยากไปทะเลมากกว่าไปภูเขา",  # noqa: E501
        " आज मौसम बहुत अच्छा था इसलिए मैं अपने दोस्तों के साथ बाज़ार गया और वहाँ हमने कुछ फल और सब्ज़ियाँ खरीदीं। उसके बाद हम सब मिलकर एक छोटी सी दुकान पर चाय पीने बैठ गए और आने वाली छुट्टियों के बारे में बातें करते रहे।",  # noqa: E501
    ],
    ids=["Thai", "Hindi"],
)
def test_ordinary_text_in_any_script_is_no_loop(text):
    decoding = Decoding((Passage(text, tuple(range(200)), -0.4),), True, -0.4)
    engine = Scripted(decoding)
    assert run(engine, LONG[: 12 * 16_000]).text == text.strip() and len(engine.tasks) == 1
    assert quality.is_loop(said(text[:20] * 20), 12)
    assert quality.is_sparse(said(text[:60]), 12)


def test_a_retry_never_replaces_a_better_decoding():
    loop, gibberish = said(" again" * 60, finished=False, score=-0.48), said(" Xq zv.", score=-4.75)
    assert "again" in run(Scripted(loop, *[gibberish] * 5), SHORT, max_new_tokens=90).text
    whole = said(" You are the only person in this conference.", score=-1.1)
    assert run(Scripted(whole, *[said(" You", score=-0.9)] * 2), SHORT).text == whole.text.strip()


def test_quick_characters_are_not_crammed_words():
    edges = itertools.pairwise(np.linspace(0, 1.6, 41))
    assert not is_miscounted([[Word("ก", *pair) for pair in edges]], [(0, 1.6)])


def test_what_the_model_takes_for_no_speech_is_dropped():
    assert run(Scripted(said(" you", score=-1.5, no_speech_probability=0.9)), SHORT).text == ""


@pytest.mark.parametrize("first", [said(" Cut short", finished=False), said(" Far too little.")])
def test_a_reached_limit_or_sparse_text_splits_the_chunk(first):
    engine = Scripted(first)
    transcript = run(engine, LONG)
    _, left, right = (task.chunk for task in engine.tasks)
    assert (left.start, right.start) == (0, len(left.samples))
    assert len(left.samples) + len(right.samples) == len(LONG)
    assert len(transcript.segments) == 2 and not transcript.truncated


def test_decoding_resumes_after_the_last_timestamp():
    engine = Scripted(said(" The opening part.", end=10.0))
    first, second = run(engine, LONG, segment_times=True).segments
    assert engine.tasks[1].chunk.offset == pytest.approx(10, abs=0.02)
    assert first.end <= second.start == pytest.approx(10, abs=0.6)


@pytest.mark.parametrize("kind", [Scripted, InWaves])
def test_segments_keep_their_order_and_the_first_chunk_sets_the_language(kind):
    engine = kind(replace(said(" x"), language="fr", finished=False))
    transcript = run(engine, np.tile(LONG, 6))
    starts = [segment.start for segment in transcript.segments]
    assert starts == sorted(starts) and len(starts) > 6
    assert [task.options.language for task in engine.waves[0]] == [None]
    assert engine.tasks[1].options.language == "fr"
    assert max(map(len, engine.waves)) == (3 if kind is InWaves else 2)


def test_a_cancelled_request_submits_no_more():
    engine, request = InWaves(), cancellation.Cancellation()
    segments = iter(SpeechPipeline(engine, AudioLimits()).start(np.tile(LONG, 9), SpeechOptions()))
    request.run(lambda: next(segments))
    request.cancel()
    with pytest.raises(CancelledError):
        request.run(lambda: list(segments))
    assert len(engine.waves) == 2


def test_a_continuous_engine_gets_a_retry_while_other_chunks_still_run():
    class FirstChunkOnly(Scripted):
        """Holds the other chunks until the first has been split, and its halves have come."""

        def submit(self, tasks, owner):
            self.waves.append(tasks)
            futures = [Future() for _ in tasks]
            held.extend(zip(tasks, futures, strict=True))
            for task, future in held:
                if task is self.tasks[0] and not future.done():
                    future.set_result(said(" Cut short", finished=False))
                elif len(self.tasks) > 3 and not future.done():
                    future.set_result(plenty(task))
            return futures

    engine, held = FirstChunkOnly(), []
    transcript = run(engine, np.tile(LONG, 6), language="en")
    assert [len(tasks) for tasks in engine.waves[:4]] == [1, 1, 1, 2]
    assert engine.waves[3][0].chunk.start == 0
    starts = [segment.start for segment in transcript.segments]
    assert starts == sorted(starts) and len(starts) == len(engine.tasks) - 1


def test_a_family_sets_the_longest_chunk_and_what_is_done_with_each():
    def transcribe(chunk, channel, options, abilities):
        decoding = yield Decode(chunk, options)
        return Outcome([Segment(decoding.text, chunk.offset, chunk.offset + chunk.seconds)])

    engine = Scripted(said(" Cut short", finished=False))
    pipeline = SpeechPipeline(engine, AudioLimits(), Family(60, transcribe))
    (transcript,) = pipeline.start(np.tile(LONG, 4), SpeechOptions("en")).result()
    assert [30 < task.chunk.seconds <= 60 for task in engine.tasks] == [True, True]
    assert transcript.text.startswith("Cut short") and len(transcript.segments) == 2


def test_the_transcript_grows_by_one_segment_at_a_time():
    engine = Scripted(said(" Cut short", finished=False))
    work = SpeechPipeline(engine, AudioLimits()).start(np.tile(LONG, 3), SpeechOptions("en"))
    assert [work.transcripts[0].segments[-1] is segment for segment in work] == [True] * 4


@pytest.mark.parametrize(
    ("spans", "miscounted"),
    [
        ([(0, 1.6), (2, 3.6), (4, 5.6)], False),
        ([(0, 1.6), (4, 5.6)], False),  # an utterance with no words is a gap, which is filled
        ([(0, 1.6), (2, 3.6), (3.6, 3.7), (4, 5.6)], True),
        ([(0, 1.6), (2, 2.8), (4, 5.6)], True),
    ],
    ids=["right", "one skipped", "one invented", "one half covered"],
)
def test_word_times_show_whether_repeats_were_counted_right(spans, miscounted):
    edges = (np.linspace(start, end, 5) for start, end in spans)
    aligned = [[Word(" word", *pair) for pair in itertools.pairwise(one)] for one in edges]
    assert is_miscounted(aligned, [(0, 1.6), (2, 3.6), (4, 5.6)]) == miscounted


class Whisperlike(Scripted):
    abilities = replace(Scripted.abilities, word_times=True, detection=True, keywords=True)


def ask(engine, audio, **parameters):
    given = Parameters({"parameters": parameters})
    options = read_speech_options(given, SpeechOptions(given.text("language", None, 9)))
    given.finish(strict=True)
    return SpeechPipeline(engine, AudioLimits()).start(audio, options).result()[0]


def test_speech_after_an_early_timestamp_is_not_decoded_twice():
    text = said(" " + np.random.default_rng(0).bytes(200).hex(), end=17.0)
    edges = itertools.pairwise(np.linspace(0, 24.5, 81))
    engine = Whisperlike(text, [[Word(" word", *pair) for pair in edges]])
    (segment,) = run(engine, LONG, language="en", segment_times=True).segments
    assert [type(task) for task in engine.tasks] == [Decode, Align]
    assert segment.end > 24


def test_a_long_recordings_first_chunk_does_not_decode_alone():
    engine = Whisperlike({"en": 0.1, "fr": 0.9})
    engine.abilities = replace(engine.abilities, word_times=False)
    run(engine, np.concatenate([LONG, silence(5), LONG, silence(5), LONG]))
    first, second, *_ = (wave for wave in engine.waves if wave)
    assert [type(task) for task in first + second] == [Detect, Decode, Decode]
    assert first[0].chunk is second[0].chunk  # so its encoding serves both


@pytest.mark.parametrize("rest", [[LONG], [SHORT, silence(5), SHORT]], ids=["one chunk", "joined"])
def test_the_language_is_detected_from_enough_speech(rest):
    engine = Whisperlike({"en": 0.1, "fr": 0.9})
    engine.abilities = replace(engine.abilities, word_times=False)
    run(engine, np.concatenate([SHORT[:16_000], silence(5), *rest]))
    detection, *decodings = engine.tasks
    assert isinstance(detection, Detect) and detection.chunk.seconds > 8
    assert {task.options.language for task in decodings} == {"fr"}


def test_a_short_doubtful_utterance_takes_its_neighbours_language():
    english, french = {"en": 0.98, "fr": 0.01, "cy": 0.01}, {"en": 0.01, "fr": 0.98, "cy": 0.01}
    heard = [english, {"en": 0.3, "fr": 0.1, "cy": 0.6}, english, french]
    spans = [(0, 4), (4.3, 5.6), (6, 9), (9.3, 12)]
    assert choose_languages(spans, heard) == ["en", "en", "en", "fr"]


class Accented(Scripted):
    """It takes all speech for Welsh, and decodes it with the given scores."""

    sure = 1.0

    def __init__(self, scores, span_detection=True):
        super().__init__()
        self.scores = scores
        self.abilities = replace(
            self.abilities, detection=True, token_scores=True, span_detection=span_detection
        )

    def submit(self, tasks, owner):
        welsh = {"en": 0.01, "cy": 0.99}
        for task in tasks:
            if isinstance(task, Decode):
                code = task.options.language
                scores = (TokenScore(b"", self.scores[code]),)
                passage = Passage(plenty(task).text, (1,), scores=scores)
                self.answers.append(
                    Decoding((passage,), True, self.scores[code], 0, code, self.sure)
                )
            else:
                self.answers.append(
                    welsh if isinstance(task, Detect) else [welsh] * len(task.spans)
                )
        return super().submit(tasks, owner)


@pytest.mark.parametrize(
    ("english", "welsh", "chosen"), [(-1.4, -0.3, "cy"), (-1.4, -0.95, "en"), (-0.2, -0.6, "en")]
)
def test_a_new_language_must_also_give_legible_text(english, welsh, chosen):
    engine = Accented({"en": english, "cy": welsh})
    assert run(engine, SHORT, expected_language="en", retries=False).language == chosen


@pytest.mark.parametrize(("sure", "chosen", "tasks"), [(0.95, "en", 1), (0.3, "cy", 5)])
def test_without_span_detection_only_a_doubtful_decoding_is_checked(sure, chosen, tasks):
    engine = Accented({"en": -0.4, "cy": -0.2}, span_detection=False)
    engine.sure = sure
    assert run(engine, SHORT, expected_language="en").language == chosen
    assert len(engine.tasks) == tasks


def test_keywords_reach_every_chunk_with_speech():
    engine = Whisperlike(said(" you", score=-1.5, no_speech_probability=0.9))
    engine.abilities = replace(engine.abilities, word_times=False)
    transcript = ask(engine, np.tile(LONG, 3), language="en", hotwords="Kubernetes, Loki")
    assert {task.options.keywords for task in engine.tasks} == {("Kubernetes", "Loki")}
    assert len(transcript.segments) == len(engine.tasks) - 1 > 1


def test_a_silent_track_gives_way_to_the_next_unless_it_was_chosen():
    content = muxed([(0, silence(2))], [(0, SHORT)])
    assert ask(Scripted(), content).text and ask(Scripted(), content, audio_track=1).text
    assert not ask(Scripted(), content, audio_track=0).text


def test_separate_channels_take_turns_on_an_engine_with_no_word_times():
    left, right = np.concatenate([SHORT, silence(3), SHORT]), np.concatenate([silence(3), SHORT])
    call = np.stack([left, np.pad(right, (0, len(left) - len(right)))], 1)
    segments = ask(Scripted(), call, channels="separate").segments
    assert [(one.speaker, round(one.start)) for one in segments] == [("A", 0), ("B", 3), ("A", 6)]


def test_server_vad_sets_where_chunks_are_cut():
    audio = np.concatenate([SHORT, silence(1.5), SHORT])
    for strategy, chunks in (("auto", 1), ({"type": "server_vad", "silence_duration_ms": 900}, 2)):
        assert len(ask(Scripted(), audio, chunking_strategy=strategy).segments) == chunks
    assert not ask(
        Scripted(), audio / 1e6, chunking_strategy={"type": "server_vad", "threshold": 1}
    ).text


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"keywords": ["a"]}, "keywords"),
        ({"multilingual": True}, "multilingual"),
        ({"languages": ["en", "fr"]}, "multilingual"),
        ({"languages": ["xx"]}, "languages"),
        ({"language": "en", "multilingual": True}, "multilingual"),
        ({"language": "en", "languages": ["fr"]}, "languages"),
        ({"channels": "separate", "num_speakers": 2}, "channels"),
        ({"chunking_strategy": "manual"}, "chunking_strategy"),
    ],
)
def test_what_an_engine_lacks_or_a_request_contradicts_is_refused_by_name(parameters, name):
    with pytest.raises(RequestError) as caught:
        ask(Scripted(), SHORT, **parameters)
    assert caught.value.parameter == name


def test_a_handlers_own_parameter_keeps_its_meaning():
    given = Parameters({"parameters": {"channels": 2}})
    assert given.integer("channels", 1, 1, 8) == 2
    assert read_speech_options(given, SpeechOptions()) == SpeechOptions()
