"""The kinds of failure that callers tell apart."""


class RequestError(ValueError):
    """A refused request. Containers turn a ValueError into status 400."""

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class TooLargeError(RequestError):
    """A request past one of the stated limits."""


class StartupError(RuntimeError):
    """A setting or checkpoint that the endpoint cannot start with."""


class EngineStoppedError(RuntimeError):
    """The model can serve no more requests."""
