"""The `listen` command."""

from pathlib import Path

from endpoint_handlers.client.parameters import parse_parameters
from endpoint_handlers.live import display, sources
from endpoint_handlers.live.client import Transcription
from endpoint_handlers.live.connecting import Connector
from endpoint_handlers.live.options import ListenOptions


def listen(file: Path | None, options: ListenOptions) -> int:
    """The exit status."""
    parameters = parse_parameters(options.parameter)
    if file is None or str(file) == "-":
        source = sources.standard_input(options.format, options.rate)
    else:
        source = sources.recording(file)
    connector = Connector(options.url, options.token, parameters, options.wait)
    with display.showing(as_json=options.events) as show:
        transcription = Transcription(source, options.silence, show)
        transcription.run(connector)
    return 3 if transcription.failures else 0
