"""A paused endpoint, which unlike a sleeping one is not woken by a request."""

from endpoint_handlers.console import Failure


def stop_if_paused(address: str, said: str) -> None:
    """`said` is a refusal's message, since the platform has no status of its own for this."""
    if "is paused" in said.lower():
        raise Failure(
            f"{address} is paused, and no request wakes it. Resume it on its page at "
            "https://endpoints.huggingface.co, or with `endpoint-handlers deploy`."
        )
