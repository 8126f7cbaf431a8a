"""Send a recording as it is, as its audio track alone, or in pieces side by side."""

import functools
import hashlib
import itertools
import json
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Protocol

from endpoint_handlers.client import transcripts
from endpoint_handlers.client.models import Answer
from endpoint_handlers.client.parameters import is_on
from endpoint_handlers.client.speech.speakers import link_speakers
from endpoint_handlers.client.speech.stitching import Reply, stitch
from endpoint_handlers.client.speech.track import CHUNK_SECONDS, Piece, Track, divided, seconds_of
from endpoint_handlers.client.speech.window import Window
from shared.audio import SAMPLE_RATE
from shared.audio.recordings import read_recordings
from shared.errors import RequestError
from shared.options import Parameters
from shared.speakers.options import NAMES, REFERENCES, SpeakerOptions
from shared.speech.engine import SpeechOptions
from shared.speech.parameters import read_speech_options

# The project's server keeps a slow reply alive. Another's must fit in the gateway's time-out.
_PIECE_SECONDS, _SILENT_PIECE_SECONDS = 300, 120
_WHOLE_PIECES = 2  # a recording of up to so many is sent whole
_NEAR_THE_LIMIT = 0.75  # a piece of this share of one that was too much is not tried
_LAST_TRIES = 4  # of a piece that cannot be divided
_SMALL_BYTES = 2**21
_BYTES_A_SECOND = 20_000  # about what FLAC takes for speech at 16 kHz
_LARGEST_BYTES = 200 * 2**20  # that the project's server takes
_OF_THE_WHOLE = ("num_speakers", "min_speakers", NAMES, REFERENCES)
_OF_LANGUAGES = ("multilingual", "languages")
_BARE_TEXTS = ("text", "srt", "vtt")
_DIVIDED = "divided"  # kept in place of a piece's reply

Heard = list[tuple[float, Reply]]  # each piece's start in seconds, and its reply


class KeptPieces(Protocol):
    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, reply: Any, /) -> None: ...


@dataclass(frozen=True)
class Link:
    """The way to an endpoint."""

    send: Callable[[bytes, dict[str, Any]], Answer]  # it waits while the endpoint is busy
    drain: Callable[[], None]  # it waits until the endpoint has finished what it was sent
    identity: Any  # all that decides the endpoint's replies
    keeps_alive: bool
    concurrency: int


class _Refused(Exception):
    def __init__(self, answer: Answer) -> None:
        self.answer = answer


def _is_too_much(answer: Answer) -> bool:
    """Handlers that return their errors have no status for a file that is too large."""
    return answer.is_cut_off or answer.status == 413 or "too large" in str(answer.error).lower()


class RecordingSender:
    """Threads share one, and with it what is learnt of the gateway's limits."""

    def __init__(self, link: Link, kept: KeptPieces | None) -> None:
        self._link, self._kept = link, kept
        self._piece_seconds = _PIECE_SECONDS if link.keeps_alive else _SILENT_PIECE_SECONDS
        self._failed_seconds = math.inf  # of the shortest request that was too much
        self._window, self._decoding = Window(link.concurrency), threading.Lock()

    def ask(self, recording: Path | bytes, parameters: dict[str, Any]) -> Answer:
        start = time.perf_counter()
        try:
            reply = self._recording(recording, parameters)
        except _Refused as refused:
            return refused.answer
        except RequestError as error:
            return Answer(time.perf_counter() - start, error=str(error))
        return Answer(time.perf_counter() - start, 200, reply)

    def _recording(self, source: Path | bytes, parameters: dict[str, Any]) -> Any:
        with self._decoding:  # so that only one large file is in memory
            content = source.read_bytes() if isinstance(source, Path) else source
            try:
                given = Parameters({"parameters": parameters})
                is_diarized = parameters.get("response_format") == "diarized_json"
                options = read_speech_options(given, SpeechOptions(), is_diarized)
                (recording,) = read_recordings([content], math.inf, options.audio_track)
            except RequestError as error:  # a handler of one's own may still take it
                recording, unread = None, error
                if len(content) > _LARGEST_BYTES:
                    raise
            track = None
            if recording and not self._is_compact(len(content), recording.seconds, options):
                track = Track.decode(recording, separate=options.separate_channels)
                content, recording = b"", None
        if track is None:
            answer = self._send(lambda: content, parameters)
            assert answer
            if answer.error is None:
                return answer.reply
            if not _is_too_much(answer):
                raise _Refused(answer)
            if recording is None:
                raise unread if len(content) > _SMALL_BYTES else _Refused(answer)
            track = Track.decode(recording, separate=options.separate_channels)
            if answer.is_cut_off:
                self._learn_limit(track.seconds)
        parameters = {name: value for name, value in parameters.items() if name != "audio_track"}
        return self._track(track, parameters, options)

    def _learn_limit(self, seconds: float) -> None:
        if seconds > CHUNK_SECONDS:  # or its length was not the cause
            self._failed_seconds = min(self._failed_seconds, seconds)

    def _goes_whole(self, seconds: float, options: SpeechOptions) -> bool:
        """Speakers are told apart best in one request, so for them any length is tried whole."""
        most = _WHOLE_PIECES * self._piece_seconds
        if options.speakers and self._link.keeps_alive:
            most = _LARGEST_BYTES // _BYTES_A_SECOND
        return seconds <= most and seconds < self._failed_seconds

    def _is_compact(self, size: int, seconds: float, options: SpeechOptions) -> bool:
        most = max(_SMALL_BYTES, seconds * _BYTES_A_SECOND)
        return self._goes_whole(seconds, options) and size <= most

    def _track(self, track: Track, parameters: dict[str, Any], options: SpeechOptions) -> Any:
        if self._goes_whole(track.seconds, options) or len(track.whole) == 2:
            try:
                return self._kept_or_sent(track, (0, len(track.frames)), parameters)
            except _Refused as refused:
                if not _is_too_much(refused.answer) or len(track.whole) == 2:
                    raise
        if str(parameters.get("response_format")).strip().lower() in _BARE_TEXTS:
            return self._laid_out(track, parameters, options)
        own = _for_a_piece(parameters, options.speakers)
        if options.multilingual is False and not is_on(parameters, "language"):
            own = self._in_one_language(track, own)
        parts = divided(track.whole, self._piece_seconds / track.frames.shape[1])
        heard = self._side_by_side(track, parts, own)
        if options.speakers:
            diarize = functools.partial(self._samples, track.seconds, parameters, options)
            heard = link_speakers(track, heard, diarize, options.speakers.names)
        return stitch(heard, track.seconds)

    def _laid_out(self, track: Track, parameters: dict[str, Any], options: SpeechOptions) -> str:
        """A bare text cannot be stitched, so it is made here from timed words."""
        rest = dict(parameters)
        kind = rest.pop("response_format").strip().lower()
        rest.pop("timestamp_granularities", None)
        layout, rest = transcripts.split_layout(rest)
        if kind == "text":
            return transcripts.spoken_text(self._track(track, rest, options))
        reply = self._track(track, rest | {"return_timestamps": "word"}, options)
        return transcripts.subtitles(reply, kind, layout, by_word="chunks" in reply)

    def _samples(
        self, seconds: float, parameters: dict[str, Any], options: SpeechOptions, samples: Track
    ) -> Any:
        """Who speaks in the speakers' samples, which may need pieces in their turn."""
        if samples.seconds > 0.9 * seconds and not self._goes_whole(samples.seconds, options):
            raise RequestError("The gateway's limits are too tight to tell the speakers apart")
        return self._track(samples, parameters, options)

    def _in_one_language(self, track: Track, parameters: dict[str, Any]) -> dict[str, Any]:
        """Give every piece the language of the first speech, where the endpoint says which."""
        start = (track.chunk_starts or [0])[0]
        opening = start, min(start + CHUNK_SECONDS * SAMPLE_RATE, len(track.frames))
        asked = {name: parameters[name] for name in _OF_LANGUAGES if name in parameters}
        asked["response_format"] = "verbose_json"
        try:
            language = self._kept_or_sent(track, opening, asked).get("language")
        except _Refused:  # it has no such format
            return parameters
        if language in (None, "und"):
            return parameters
        rest = {name: value for name, value in parameters.items() if name not in _OF_LANGUAGES}
        return rest | {"language": language}

    def _side_by_side(self, track: Track, parts: list[Piece], parameters: dict[str, Any]) -> Heard:
        # Unlike an executor's, this pool's threads do not keep an interrupted process alive.
        with ThreadPool(min(self._link.concurrency, len(parts))) as pool:
            found = pool.imap(lambda part: self._piece(track, part, parameters), parts)
            return [one for some in found for one in some]

    def _piece(self, track: Track, piece: Piece, parameters: dict[str, Any]) -> Heard:
        if (reply := self._kept_or_sent(track, piece, parameters)) != _DIVIDED:
            return [(piece[0] / SAMPLE_RATE, reply if isinstance(reply, dict) else {"text": reply})]
        return self._side_by_side(track, divided(piece, seconds_of(piece) / 2), parameters)

    def _kept_or_sent(self, track: Track, piece: Piece, parameters: dict[str, Any]) -> Any:
        """Its reply, or _DIVIDED for a piece that is too much and has a cut."""
        digest = hashlib.sha256(track.frames[piece[0] : piece[-1]].data)
        digest.update(json.dumps([self._link.identity, parameters], sort_keys=True).encode())
        key, seconds, divides = digest.hexdigest(), seconds_of(piece), len(piece) > 2
        if self._kept is not None and (reply := self._kept.get(key)) is not None:
            return reply

        def content() -> bytes | None:
            """Another piece may have found the limit while this one waited for its turn."""
            is_hopeless = divides and seconds > _NEAR_THE_LIMIT * self._failed_seconds
            return None if is_hopeless else track.encode(piece[0], piece[-1])

        is_short = seconds <= 2 * CHUNK_SECONDS
        answer = self._send(content, parameters, _LAST_TRIES if is_short and not divides else 1)
        if answer and answer.error is not None:
            if is_too_much := _is_too_much(answer):
                self._learn_limit(seconds)
            if not (divides and is_too_much):
                raise _Refused(answer)
        reply = answer.reply if answer and answer.error is None else _DIVIDED
        if self._kept is not None and piece != (0, len(track.frames)):
            self._kept[key] = reply
        return reply

    def _send(
        self, content: Callable[[], bytes | None], parameters: dict[str, Any], tries: int = 1
    ) -> Answer | None:
        """A request that is cut off is sent again. Only failing `tries` times alone ends that."""
        for attempt in itertools.count():
            with self._window.turn() as turn:
                if (body := content()) is None:
                    break
                answer = self._link.send(body, parameters)
                if not answer.is_cut_off:
                    self._window.answered(answer.seconds)
                    return answer
                if answer.status is None and not attempt:
                    continue  # a replica that stops drops its connections
                self._window.timed_out(answer.seconds)
                self._link.drain()
            if not (tries := tries - turn.alone):
                return answer
        return None


def _for_a_piece(parameters: dict[str, Any], speakers: SpeakerOptions | None) -> dict[str, Any]:
    """Not everyone speaks in each piece. The samples of them all get the counts and the names."""
    if speakers is None:
        return dict(parameters)
    own = {name: value for name, value in parameters.items() if name not in _OF_THE_WHOLE}
    return own | {"speakers": True, "max_speakers": speakers.max_speakers}
