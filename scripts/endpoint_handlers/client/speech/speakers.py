"""Give the speakers of a recording's pieces the letters of the whole recording.

Each piece has letters of its own. So a few seconds of each of its speakers are joined into one
short recording, and the endpoint says who is who in that.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from endpoint_handlers.client.speech.stitching import TIMED, Reply, span_of
from endpoint_handlers.client.speech.track import Track
from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.speakers.turns import letters
from shared.speech.segments import Span, join_spans, length, overlap

Voice = tuple[int, str]  # a piece's number, and a speaker's letter in it

_SAMPLE_SECONDS = 15.0  # of each voice
_LARGEST_SHARE = 0.4  # of a voice's speech, or a recording of samples might never get shorter
_SHORTEST_SAMPLE_SECONDS = 3.0
_GAP_SECONDS = 0.5


def _labelled(reply: Reply) -> list[Reply]:
    return [one for one in reply.get("chunks") or reply.get("segments", ()) if one.get("speaker")]


def _sample(spans: Sequence[Span]) -> Iterator[Span]:
    """A voice's longest stretches, since short ones are the most often given to the wrong one."""
    left = min(_SAMPLE_SECONDS, max(_SHORTEST_SAMPLE_SECONDS, _LARGEST_SHARE * length(spans)))
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
        if (taken := min(left, end - start)) > 0:
            yield start, start + taken
            left -= taken


def _samples(pieces: Sequence[tuple[float, Reply]]) -> dict[Voice, list[Span]]:
    spoken: defaultdict[Voice, list[Span]] = defaultdict(list)
    for number, (offset, reply) in enumerate(pieces):
        for letter, turn in itertools.groupby(_labelled(reply), lambda one: one["speaker"]):
            spans = [(start + offset, end + offset) for start, end in map(span_of, turn)]
            spoken[number, letter] += join_spans(spans)
    return {voice: [*_sample(spans)] for voice, spans in spoken.items()}


def link_speakers(
    track: Track,
    pieces: Sequence[tuple[float, Reply]],
    diarize: Callable[[Track], Reply],
    known: Container[str],
) -> list[tuple[float, Reply]]:
    """`diarize` gives a reply with speakers. `known` holds the names that stay."""
    places: dict[Voice, Span] = {}
    parts: list[Samples] = []
    gap, clock = np.zeros((round(_GAP_SECONDS * SAMPLE_RATE), 1), np.float32), 0.0
    for voice, spans in _samples(pieces).items():
        own = [track.frames[round(a * SAMPLE_RATE) : round(b * SAMPLE_RATE)] for a, b in spans]
        parts += [*own, gap]
        places[voice] = clock, (clock := clock + sum(map(len, [*own, gap])) / SAMPLE_RATE)
    heard = _labelled(diarize(Track.spooled(parts))) if parts else []
    names: dict[Voice, str] = {}
    for voice, place in places.items():
        shares: Counter[str] = Counter()
        for entry in heard:
            shares[entry["speaker"]] += round(1000 * overlap(place, [span_of(entry)]))
        # A voice with a word or two may get none in its sample. It is then taken for the last.
        last = next(reversed(names.values()), "A")
        names[voice] = max(+shares, key=shares.__getitem__, default=last)
    unknown = dict.fromkeys(name for name in names.values() if name not in known)
    in_order = dict(zip(unknown, letters(known), strict=False))

    def renamed(number: int, entry: Reply) -> Reply:
        name = names.get((number, entry.get("speaker", "")))
        return entry | {"speaker": in_order.get(name, name)} if name else entry

    return [
        (
            offset,
            reply
            | {key: [renamed(number, one) for one in reply[key]] for key in TIMED if key in reply},
        )
        for number, (offset, reply) in enumerate(pieces)
    ]
