"""The audio that has no final text yet, kept so that a new session can hear it again."""

import threading

from endpoint_handlers.console import Failure
from endpoint_handlers.live.sources import AudioSource


class Tape:
    """It records while there is no connection too. Positions are bytes from the source's start."""

    def __init__(self, source: AudioSource) -> None:
        self.source, self.changed = source, threading.Condition()
        self.start = self.end = 0
        self.stopped = False
        self.error: Failure | None = None
        self._audio = bytearray()
        # A daemon, since it may be waiting for standard input at the end.
        threading.Thread(target=self._record, daemon=True).start()

    def _record(self) -> None:
        try:
            for message in self.source.paced():
                with self.changed:
                    if self.stopped:
                        return
                    self._audio += message
                    self.end += len(message)
                    self.changed.notify_all()
        except Exception as error:
            self.error = Failure(str(error))
        self.stop()

    def stop(self) -> None:
        with self.changed:
            self.stopped = True
            self.changed.notify_all()

    def read(self, position: int, most: int) -> bytes:
        with self.changed:
            return bytes(self._audio[position - self.start : position - self.start + most])

    def forget_before(self, position: int) -> None:
        with self.changed:
            position -= position % self.source.sample_bytes
            if (count := min(position, self.end) - self.start) > 0:
                del self._audio[:count]
                self.start += count
