"""The real server on a thread, around models that answer at once or when a test lets them."""

import contextlib
import math
import random
import socket
import threading
from concurrent.futures import Future, InvalidStateError
from types import SimpleNamespace

import uvicorn

from shared import cancellation
from shared.audio.inputs import AudioLimits
from shared.completion import Candidate, Completion, Piece, Token
from shared.options import Parameters
from shared.serving.app import create_app
from shared.serving.settings import ServerSettings
from shared.speech.engine import (
    Abilities,
    Align,
    Decoding,
    Detect,
    Passage,
    SpeechOptions,
    TokenScore,
    Word,
)
from shared.speech.pipeline import SpeechPipeline
from shared.speech.segments import join_spans
from shared.speech.whisper.parameters import Defaults, read_language, read_prompt
from support.audio import SAMPLE
from support.server import wait_until

UNSURE = "<b>doubtful</b>"
WHISPER_LIKE = Abilities(
    1,
    segment_times=True,
    word_times=True,
    translation=True,
    languages=frozenset({"de", "en", "fr"}),
    detection=True,
    keywords=True,
    token_scores=True,
)


class Paced:
    """Does its steps at once, or only as many as `allow` has let it."""

    def __init__(self):
        self._lock = threading.RLock()
        self.reset()

    def reset(self):
        self.asked, self.futures, self._waiting, self._allowed = [], [], [], math.inf

    def allow(self, steps=math.inf):
        with self._lock:
            self._allowed = steps
            while self._waiting and self._allowed > 0:
                self._allowed -= 1
                with contextlib.suppress(InvalidStateError):  # it was cancelled
                    self._waiting.pop(0)()

    def _queue(self, *steps):
        with self._lock:
            self._waiting += steps
            self.allow(self._allowed)

    def _future(self):
        self.futures.append(future := Future())
        cancellation.watch([future])
        return future


class Listener(Paced):
    """Each utterance is a line that names its time and the number of its decoding: a step."""

    alive = True

    def __init__(self, abilities):
        super().__init__()
        self.abilities = abilities

    def submit(self, tasks, owner):
        return list(map(self._start, tasks))

    def _start(self, task):
        future = self._future()
        if isinstance(task, Detect):
            future.set_result({"fr": 0.9, "en": 0.1})
        elif isinstance(task, Align):
            future.set_result([list(_words(passage)) for passage in task.decoding.passages])
        else:
            self.asked.append(task.options)
            decoding = self._decode(task.chunk, task.options)
            self._queue(lambda: future.set_result(decoding))
        return future

    def _decode(self, chunk, options):
        said = f" Take {len(self.asked)} at {{:.0f}} is {UNSURE} here."
        passages = (
            _passage(said.format(chunk.offset + start), start, end)
            for start, end in join_spans(chunk.speech(), 0.6)
        )
        language = (options.language or "fr") if self.abilities.languages else None
        return Decoding(tuple(passages), True, language=language)


def _passage(text, start, end):
    """Each word is one token."""
    scores = tuple(
        TokenScore(f" {word}".encode(), math.log(0.2 if word == UNSURE else 0.9))
        for word in text.split()
    )
    return Passage(text, tuple(range(len(scores))), -0.1, start, end, scores)


def _words(passage):
    step = (passage.end - passage.start) / len(passage.scores)
    for number, score in enumerate(passage.scores):
        start = passage.start + number * step
        yield Word(score.piece.decode(), start, start + step, (number,), (score,))


class Transcriber:
    def __init__(self, abilities=WHISPER_LIKE, language=None):
        self.model, self._language = Listener(abilities), language
        self.pipeline = SpeechPipeline(self.model, AudioLimits())

    def read_options(self, parameters):
        return SpeechOptions(
            language=read_language(parameters, Defaults(self._language))[0],
            prompt=read_prompt(parameters),
            max_new_tokens=parameters.integer("max_new_tokens", 99, 1, 300),
            retries=False,
        )

    def __call__(self, data):
        (transcript,) = self.pipeline.start(data["inputs"], SpeechOptions(retries=False)).result()
        return {"text": transcript.text}


class Writer(Paced):
    """Each token is a step: a line that the seed decides, of probability 0.9 and 0.1 in turn."""

    @property
    def model(self):
        return self

    def read_options(self, parameters):
        return SimpleNamespace(
            length=parameters.integer("max_new_tokens", 16, 0, 1000),
            sequences=parameters.integer("num_return_sequences", 1, 1, 8),
            temperature=parameters.number("temperature", 1.0, 0, 100),
            top_p=parameters.number("top_p", 1.0, 0, 1),
            top_k=parameters.integer("top_k", 0, 0, 1000),
            seed=parameters.integer("seed", 0, 0, 2**64),
            stop=parameters.text("stop", "", 100),
            top=parameters.integer("top_n_tokens", 0, 0, 5),
        )

    def __call__(self, data):
        return {}

    def complete(self, prompts, parameters):
        self.asked.append(options := self.read_options(Parameters({"parameters": parameters})))
        draw, other = random.Random(options.seed), Candidate(0, "other", math.log(0.05), False)

        def pieces():
            for place in range(options.length):
                for sequence in range(options.sequences):
                    text, score = f" 🙂{draw.randint(100, 999)}\n", math.log((0.9, 0.1)[place % 2])
                    token = Token(1, text, text, 9 + place * len(text), score, False, (other,))
                    reason = "length" if place + 1 == options.length else None
                    yield Piece(0, sequence, text, reason, place + 1, [token])

        def start(emit):
            future = self._future()
            steps = [lambda piece=piece: emit(piece) for piece in pieces()]
            self._queue(*steps, lambda: future.set_result(None))
            return [future]

        return Completion([1], options.sequences, start)


@contextlib.contextmanager
def serving_here(handler, api_key=""):
    sample = {"inputs": SAMPLE} if hasattr(handler, "pipeline") else None
    app = create_app(handler, "stand-in", ServerSettings(api_key=api_key), sample)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            url = f"http://127.0.0.1:{listening.getsockname()[1]}"
            yield SimpleNamespace(url=url, model=handler.model)
        finally:
            server.should_exit = True
            thread.join()
            app.state.threads.shutdown(wait=False)
