"""Work written as generators, which yield each task that they need and are sent its result."""

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from shared.speech.engine import Task

Result = TypeVar("Result")

# It may also yield a list of other Steps, and is then sent the list of their results.
Steps = Generator[Any, Any, Result]
_Continuation = Callable[[Any], list[Task]]


class StepsRunner:
    """Each call gives the tasks that can now start. With `parallel` off, that is one at most."""

    def __init__(self, steps: Steps[Any], *, parallel: bool) -> None:
        self.result: Any = None
        self._steps, self._parallel = steps, parallel
        self._waiting: dict[int, _Continuation] = {}  # by the id of its task

    def start(self) -> list[Task]:
        return self._advance(self._steps, self._finish, None)

    def resume(self, task: Task, result: Any) -> list[Task]:
        return self._waiting.pop(task.id)(result)

    @property
    def done(self) -> bool:
        return not self._waiting

    def _finish(self, result: Any) -> list[Task]:
        self.result = result
        return []

    def _advance(self, steps: Steps[Any], then: _Continuation, sent: Any) -> list[Task]:
        try:
            step = steps.send(sent)
        except StopIteration as end:
            return then(end.value)
        resume = functools.partial(self._advance, steps, then)
        if not isinstance(step, list):
            self._waiting[step.id] = resume
            return [step]
        if not (self._parallel and step):
            return self._advance(_in_turn(step), resume, None)
        results: dict[int, Any] = {}

        def ended(number: int, result: Any) -> list[Task]:
            results[number] = result
            return [] if len(results) < len(step) else resume([results[n] for n in sorted(results)])

        branches = ((branch, functools.partial(ended, n)) for n, branch in enumerate(step))
        return [task for branch, end in branches for task in self._advance(branch, end, None)]


def _in_turn(branches: list[Steps[Result]]) -> Steps[list[Result]]:
    results = []
    for branch in branches:
        results.append((yield from branch))
    return results
