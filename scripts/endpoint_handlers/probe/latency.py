"""The two figures by which latency is reported."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Latency:
    median_seconds: float
    p95_seconds: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency | None":
        """The percentile is by nearest rank, so it is a time that a request really took."""
        if not seconds:
            return None
        ranked = sorted(seconds)
        return cls(statistics.median(ranked), ranked[math.ceil(len(ranked) * 95 / 100) - 1])


def milliseconds(latency: Latency | None) -> list[str]:
    if latency is None:
        return ["-", "-"]
    return [f"{one * 1000:,.1f}" for one in (latency.median_seconds, latency.p95_seconds)]
