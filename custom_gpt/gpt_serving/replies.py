"""Finished sequences as JSON. `details` has Text Generation Inference's shape."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from gpt_serving.engine import Row, Task
from gpt_serving.tokenizer import Tokenizer
from shared.generation.stopping import TextDecoder


def format_replies(tasks: Iterable[Task], tokenizer: Tokenizer) -> list[Iterator[dict[str, Any]]]:
    """For each prompt, one object for each sequence, made at its turn: each repeats the prompt."""
    by_prompt = itertools.groupby(tasks, lambda task: task.index)
    return [_sequences(list(own), tokenizer) for _, own in by_prompt]


def _sequences(tasks: list[Task], tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    for task in tasks:
        for row in task.rows:
            reply: dict[str, Any] = {"generated_text": task.prompt.shown + row.continuation.text}
            if task.options.details:
                reply["details"] = _details(task, row, tokenizer)
            yield reply


def _details(task: Task, row: Row, tokenizer: Tokenizer) -> dict[str, Any]:
    decoder = TextDecoder(tokenizer.decode, task.prompt.tokens)
    pairs = zip(row.continuation.tokens, row.log_probabilities, strict=True)
    return {
        "finish_reason": row.continuation.finish_reason,
        "generated_tokens": len(row.continuation.tokens),
        "seed": task.options.sampling.seed,
        "prefill": [],
        "tokens": [
            {
                "id": token,
                "text": decoder.push(token),
                "logprob": log_probability,
                "special": token in tokenizer.special,
            }
            for token, log_probability in pairs
        ],
    }
