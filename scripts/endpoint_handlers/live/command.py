"""The `listen` command."""

from pathlib import Path

from endpoint_handlers.client.parameters import parse_parameters
from endpoint_handlers.live import client, display, sources
from endpoint_handlers.live.options import ListenOptions


def listen(file: Path | None, options: ListenOptions) -> int:
    """The exit status."""
    parameters = parse_parameters(options.parameter)
    if file is None or str(file) == "-":
        source = sources.standard_input(options.format, options.rate)
    else:
        source = sources.recording(file)
    with (
        client.connected(options.url, options.token, parameters) as socket,
        display.showing(as_json=options.events) as show,
    ):
        failures = client.transcribe(socket, source, options.silence, show)
    return 3 if failures else 0
