"""Long computations that pause now and then, so that other requests can take a step."""

from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")

# At each pause it yields the cost since the last, in tokens that went through the whole model.
Work = Generator[float, None, Result]


def run_to_end(work: Work[Result]) -> Result:
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: Result = end.value
            return result
