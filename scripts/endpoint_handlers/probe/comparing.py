"""The `compare` command."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem, in_order
from endpoint_handlers.client.models import Answer, LocalModel
from endpoint_handlers.client.remote import Endpoint, may_share_token, parse_url
from endpoint_handlers.console import Failure, aligned, printable, say, stdout_kept_clean
from endpoint_handlers.probe.differences import Difference, TextSpan, find_differences
from endpoint_handlers.probe.identity import serves
from endpoint_handlers.probe.inputs import ProbeInputs
from endpoint_handlers.probe.latency import Latency, milliseconds
from endpoint_handlers.probe.options import CompareOptions, Tolerance
from endpoint_handlers.probe.reports import Reports
from endpoint_handlers.project.folders import Folder

BEYOND_TOLERANCE = 3

_BUSY_SECONDS = 10  # once an endpoint is awake, a status that lasts longer is its answer
_INPUTS_SHOWN, _DIFFERENCES_SHOWN = 10, 3  # in the terminal
_EXCERPT, _CONTEXT = 300, 30  # characters
_UNKNOWN: dict[str, str | None] = {"root": None, "fingerprint": None}


class _Remote:
    """Unlike in a run, a status that every request would get is an answer to compare."""

    def __init__(self, endpoint: Endpoint, sample: Any, wait: int) -> None:
        self._endpoint, self.name, self._wait = endpoint, endpoint.shown, min(wait, _BUSY_SECONDS)
        # Without the sample's own parameters, some of which crash the original handlers.
        endpoint.wake(sample, {}, wait)

    def served(self) -> dict[str, str | None]:
        found = self._endpoint.served()
        return {"root": found.root, "fingerprint": found.fingerprint} if found else _UNKNOWN

    def ask(self, content: Any, parameters: dict[str, Any]) -> Answer:
        answer = self._endpoint.persist(self._endpoint.request(content, parameters), self._wait)
        if not answer.connected:
            raise Failure(f"{self.name} has stopped answering: {answer.error}")
        return answer


class _Comparison:
    """Only the inputs that differ are kept."""

    def __init__(self, tolerance: Tolerance, *, speech: bool) -> None:
        self._tolerance, self._speech = tolerance, speech
        self._seconds: tuple[list[float], list[float]] = [], []  # of each side's replies
        self._differing: list[tuple[str, str | None, list[Difference]]] = []
        self._count = self._same = 0
        self.answered = 0  # inputs that at least one side answered
        self.first_error: str | None = None

    def _allows(self, difference: Difference) -> bool:
        limits = {"score": self._tolerance.score, "words": self._tolerance.words}
        return difference.kind in limits and difference.size <= limits[difference.kind]

    def add(self, one: InputItem, old: Answer, new: Answer) -> None:
        self._count += 1
        for seconds, answer in zip(self._seconds, (old, new), strict=True):
            if answer.error is None:
                seconds.append(answer.seconds)
            else:
                self.first_error = self.first_error or answer.message
        answered = old.error is None or new.error is None
        self.answered += answered
        if found := find_differences(old, new, speech=self._speech):
            found.sort(key=self._allows)
            sides = one.content.values() if isinstance(one.content, dict) else [one.content]
            text = None if self._speech else " | ".join(sides)[:_EXCERPT]
            self._differing.append((one.name, text, found))
        elif answered:
            self._same += 1

    def report(self, names: Sequence[str], left_out: int) -> dict[str, Any]:
        """An input that both sides refused counts as not compared."""
        inputs, compared = self._count + left_out, self._same + len(self._differing)
        allows = self._allows
        self._differing.sort(key=lambda one: (allows(one[2][0]), one[2][0].rank))
        beyond = sum(not allows(found[0]) for _, _, found in self._differing)
        old, new = (
            {"name": name, "errors": self._count - len(seconds), "latency": Latency.of(seconds)}
            for name, seconds in zip(names, self._seconds, strict=True)
        )
        return {
            "passed": 2 * self.answered > inputs and beyond / compared <= self._tolerance.inputs,
            "tolerance": asdict(self._tolerance),
            "inputs": inputs,
            "answered": self.answered,
            "same": self._same,
            "within_tolerance": len(self._differing) - beyond,
            "beyond_tolerance": beyond,
            "not_compared": inputs - compared,
            "first_error": self.first_error,
            "old": old,
            "new": new,
            "differing": [
                {"input": name, "text": text, "tolerated": allows(found[0]), "differences": found}
                for name, text, found in self._differing
            ],
        }


def _served_by(side: _Remote | LocalModel) -> dict[str, str | None]:
    return side.served() if isinstance(side, _Remote) else _UNKNOWN | {"root": side.weights}


def _identities(report: dict[str, Any]) -> list[str]:
    """A side that was named by mistake would otherwise pass unnoticed."""
    lines = []
    for side in ("old", "new"):
        root, fingerprint, changed = (report[side][k] for k in ("root", "fingerprint", "changed"))
        lines.append(f"The {side} side {serves(root, fingerprint)}.")
        if changed:
            lines.append(f"The {side} side changed its weights or settings midway. Compare again.")
    if report["old"]["fingerprint"] == (report["new"]["fingerprint"] or ""):
        lines.append(
            "Both began with the same weights and settings, and only their code may differ."
        )
    return lines


def _verdict(report: dict[str, Any]) -> list[str]:
    allowed, remarks = report["tolerance"], []
    if count := report["not_compared"]:
        cause = f" The first error: {report['first_error']}" if report["first_error"] else ""
        remarks.append(f"Not compared, as neither side answered them: {count:,}.{cause}")
    if 2 * report["answered"] <= report["inputs"]:
        remarks.append("To pass, more than half of the inputs need an answer.")
    return [
        f"{'Passed' if report['passed'] else 'Failed'}. Of {report['inputs']:,} inputs, "
        f"{report['same']:,} are the same, {report['within_tolerance']:,} differ within the "
        f"tolerance, and {report['beyond_tolerance']:,} beyond it.",
        *remarks,
        f"The tolerance is {allowed['score']:g} in a score and {allowed['words'] * 100:g}% of a "
        f"reply's words, and {allowed['inputs'] * 100:g}% of the inputs may be beyond it.",
        *_identities(report),
    ]


def _sides(report: dict[str, Any]) -> list[list[str]]:
    rows = [["Side", "Median ms", "95th percentile ms", "Errors"]]
    for side in ("old", "new"):
        name, latency, errors = (report[side][key] for key in ("name", "latency", "errors"))
        rows.append([f"{side}: {name}", *milliseconds(latency), f"{errors:,}"])
    return rows


def _marked(spans: Sequence[TextSpan]) -> str:
    """One line, with what differs in brackets and little of the rest."""

    def shown(text: str, differs: bool) -> str:
        if differs:
            words = text.strip(" ") or text
            return text.replace(words, f"[{words}]", 1)
        return f"{text[:_CONTEXT]} … {text[-_CONTEXT:]}" if len(text) > 3 * _CONTEXT else text

    return "".join(shown(*span) for span in spans)[:_EXCERPT].rstrip(" ")


def _print(report: dict[str, Any]) -> None:
    """The worst inputs beyond the tolerance, or else the one that comes nearest to it."""
    lines, shown = [], min(report["beyond_tolerance"], _INPUTS_SHOWN) or 1
    for one in report["differing"][:shown]:
        remark = " (within the tolerance)" if one["tolerated"] else ""
        lines.append(one["input"] + remark + (f": {one['text'][:60]}" if one["text"] else ""))
        for found in one["differences"][:_DIFFERENCES_SHOWN]:
            lines.append(f"  {found.summary}")
            lines += [f"    old: {_marked(found.old)}", f"    new: {_marked(found.new)}"]
        lines.append("")
    if (more := len(report["differing"]) - shown) > 0:
        lines += [f"Inputs that differ less: {more:,}. The reports of --out list them all.", ""]
    for line in (*lines, *aligned(_sides(report)), "", *_verdict(report)):
        say(printable(line))


def compare(folder: Folder, files: list[Path], options: CompareOptions) -> int:
    """The exit status."""
    reports = Reports(options.reports, folder.name, files, options.parameter)
    reports.begin()
    inputs = ProbeInputs(folder, files, options.table, options.parameter)
    url = parse_url(options.url)
    first, second = Endpoint(url, options.token, options.concurrency), None
    if options.against:
        refuse_options(
            "cannot go with --against: the endpoint has its own.", weights=options.weights
        )
        address = parse_url(options.against, "--against")
        token = options.against_token or (options.token if may_share_token(url, address) else None)
        second = Endpoint(address, token, options.concurrency, "AGAINST_TOKEN")
    comparison = _Comparison(options.tolerance, speech=folder.takes_audio)
    with stdout_kept_clean():
        old = _Remote(first, inputs.sample, options.wait)
        new: _Remote | LocalModel
        if second:
            new = _Remote(second, inputs.sample, options.wait)
        else:
            new = LocalModel(folder, options.weights)
            new.start()
        before = [_served_by(side) for side in (old, new)]
        # One input to a request, since the original handlers do not all take lists.
        answered = in_order(
            lambda one: [side.ask(one.content, inputs.parameters) for side in (old, new)],
            itertools.islice(inputs, options.limit),
            options.concurrency,
        )
        total = min(inputs.total, options.limit or inputs.total)
        for one, answers in tqdm(answered, total=total, unit="input", disable=None, leave=False):
            comparison.add(one, *answers)
    if not comparison.answered:
        cause = comparison.first_error or "no input could be read"
        raise Failure(f"Neither side answered any input, so nothing was compared: {cause}")
    report = comparison.report((old.name, new.name), inputs.left_out)
    for name, side, served in zip(("old", "new"), (old, new), before, strict=True):
        prints = {served["fingerprint"], _served_by(side)["fingerprint"]} - {None}
        report[name] |= {**served, "changed": len(prints) > 1}
        report["passed"] &= len(prints) <= 1
    shown = {"verdict": _verdict(report), "table": _sides(report)}
    reports.write(report, "compare", **shown)
    _print(report)
    return 0 if report["passed"] else BEYOND_TOLERANCE
