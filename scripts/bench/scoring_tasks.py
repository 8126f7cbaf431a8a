"""One small lm_eval task of each kind, cut from any running text, and a model that runs them."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Their lengths in words follow HellaSwag's, WikiText's paragraphs, and short answers.
_CONTEXT_WORDS, _ENDING_WORDS, _DOCUMENT_WORDS, _NEW_TOKENS = (20, 55), (10, 30), (150, 450), 24
_CHOICES = 4

TASKS: dict[str, dict[str, Any]] = {
    "multiple_choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "context",
        "doc_to_target": "next",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": _NEW_TOKENS, "do_sample": False},
        "filter_list": [
            {
                "name": "first_word",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(\S+)"},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path, text: str, questions: int) -> None:
    """There are as many generations as questions, and a quarter as many documents."""
    words, draw = text.split(), random.Random(0)

    def passage(lengths: tuple[int, int], start: int | None = None) -> tuple[str, int]:
        start = draw.randrange(len(words) - _DOCUMENT_WORDS[1]) if start is None else start
        end = start + draw.randint(*lengths)
        return " ".join(words[start:end]), end

    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in TASKS}
    for number in range(questions):
        (context, end), label = passage(_CONTEXT_WORDS), number % _CHOICES
        endings = [passage(_ENDING_WORDS, end if n == label else None)[0] for n in range(_CHOICES)]
        rows["multiple_choice"].append({"context": context, "endings": endings, "label": label})
        rows["generation"].append({"context": context, "next": words[end]})
        if number % 4 == 0:
            rows["perplexity"].append({"text": passage(_DOCUMENT_WORDS)[0]})
    for name, task in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows[name]))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        config = {"task": name, "test_split": "test", **source, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(config))  # JSON is YAML too


def evaluator(tasks: str, model: str, arguments: dict[str, Any]) -> Callable[[Any], Any]:
    """A factory for the harness. From a task's name and a limit to its scores and raw answers."""
    import lm_eval
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    language_model = get_model(model)(**arguments)
    manager = TaskManager(include_path=tasks, include_defaults=False)

    def evaluate(request: tuple[str, int | None]) -> dict[str, Any]:
        name, limit = request
        # Not simple_evaluate, which spends seconds on describing the machine.
        found = lm_eval.evaluate(language_model, manager.load([name]), limit, bootstrap_iters=0)
        scores = {
            key.partition(",")[0]: float(value)
            for key, value in found["results"][name].items()
            if "," in key and "stderr" not in key
        }
        answers = [one[0] for sample in found["samples"][name] for one in sample["resps"]]
        return {"scores": scores, "answers": answers}

    return evaluate
