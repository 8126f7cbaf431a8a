"""What a handler may offer beyond `__call__`, and what the server does with each.

A handler inherits none of these. It only needs members of the same names.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from shared.chat import Message
from shared.completion import Completer, Completion
from shared.options import Parameters, Schema, describe
from shared.stats import EngineStats

if TYPE_CHECKING:  # only speech repos carry the speech package
    from shared.speech.engine import SpeechOptions
    from shared.speech.pipeline import SpeechPipeline

Handler = Callable[[dict[str, Any]], Any]


@runtime_checkable
class SupportsHealth(Protocol):
    alive: bool  # /health gives 503 once this is false


@runtime_checkable
class SupportsStats(Protocol):
    stats: EngineStats  # shown in /metrics. A speech handler's are read from its engine


@runtime_checkable
class SupportsOptions(Protocol):
    def read_options(self, parameters: Parameters, /) -> Any:
        """Read the model's own parameters. /docs and the playground list those that it reads."""


@runtime_checkable
class SupportsParameters(Protocol):
    def read_parameters(self, parameters: Parameters, /) -> Any:
        """Read what POST / takes, for /docs, if that is more than `read_options` reads."""


@runtime_checkable
class SupportsLazyReply(Protocol):
    def lazy_reply(self, data: dict[str, Any], /) -> Any:
        """What `__call__` gives, with iterators for its lists, to be written as they are made."""


@runtime_checkable
class SupportsTranscription(Protocol):
    """Gets audio bodies, the transcription routes, /v1/realtime, /render and the playground."""

    pipeline: "SpeechPipeline"

    def read_options(self, parameters: Parameters, /) -> "SpeechOptions": ...


@runtime_checkable
class SupportsCompletion(Completer, Protocol):
    """With `complete`, a handler gets /v1/completions, streaming on POST / and the playground."""


@runtime_checkable
class SupportsChat(Protocol):
    """Gets /v1/chat/completions, and a playground that holds a conversation."""

    # The parameters that a request starts from. None means that these weights cannot chat: the
    # route is then left out of /docs and the playground, and `chat` says why it refuses.
    chat_defaults: Mapping[str, Any] | None

    def chat(self, messages: Sequence[Message], parameters: Any, /) -> Completion:
        """Raise RequestError at once, or start generating the assistant's next message."""


@runtime_checkable
class SupportsTokenizer(Protocol):
    tokenizer: object  # beside `complete`, a `TextTokenizer` gets /tokenize and /detokenize


@runtime_checkable
class SupportsSentences(Protocol):
    splits_sentences: bool  # if true, the playground scores each sentence of a text


def describe_options(handler: object) -> dict[str, Schema]:
    return describe(handler.read_options) if isinstance(handler, SupportsOptions) else {}
