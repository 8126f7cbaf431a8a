"""The `load` command."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import in_order
from endpoint_handlers.client.models import Answer
from endpoint_handlers.client.remote import Endpoint, parse_url
from endpoint_handlers.console import Failure, printable, say, warn
from endpoint_handlers.probe import workload
from endpoint_handlers.probe.identity import refuse_another_model, serves
from endpoint_handlers.probe.inputs import ProbeInputs
from endpoint_handlers.probe.latency import milliseconds
from endpoint_handlers.probe.options import LoadOptions, LoadPlan
from endpoint_handlers.probe.reports import Reports
from endpoint_handlers.probe.steps import MOST_ERRORS, LoadStep, best_step, climb, reason_to_stop
from endpoint_handlers.probe.workload import AUDIO, TEXTS, TOKENS, LoadRequest, WorkUnit
from endpoint_handlers.project.folders import Folder

_MOST_COUNTED = 32  # requests whose tokens are counted
_COUNTING_CLIENTS = 4
_ERRORS_SHOWN = 3


def _choose_work(
    folder: Folder, inputs: ProbeInputs, options: LoadOptions
) -> tuple[list[LoadRequest], WorkUnit]:
    most = options.plan.max_requests
    if options.batch > 1 and (folder.takes_audio or "batch" not in folder.table("run")):
        raise Failure(f"--batch needs a model that takes lists of texts, unlike {folder.name}.")
    if folder.takes_audio:
        return workload.first_of(workload.of_recordings(inputs), most), AUDIO
    texts = workload.of_texts(inputs, options.batch)
    if "generated_text" in str(folder.table("smoke")["expect"]):
        return workload.first_of(texts, min(most, _MOST_COUNTED)), TOKENS
    return workload.first_of(texts, most), TEXTS


def _announce(work: Sequence[LoadRequest], unit: WorkUnit, plan: LoadPlan, address: str) -> None:
    steps = len(plan.clients)
    sent = [work[number % len(work)] for number in range(plan.max_requests)]
    amount = steps * sum(one.amount for one in sent)
    held = f"{amount / 3600:,.1f} hours of audio" if unit is AUDIO else f"{amount:,.0f} texts"
    megabytes = steps * sum(one.size for one in sent) / 1e6
    first = f", and {len(work)} to count tokens" if unit is TOKENS else ""
    say(
        f"This sends to {address} for up to {steps * plan.seconds:g} s: {plan.seconds:g} s each "
        f"with {', '.join(map(str, plan.clients))} clients.\n"
        f"That is at most {steps * plan.max_requests:,} requests ({held}, {megabytes:,.1f} MB), "
        f"after one to wake it{first}. Different requests: {len(work):,}."
    )


def _in_tokens(
    endpoint: Endpoint, work: list[LoadRequest], parameters: dict[str, Any], wait: int
) -> list[LoadRequest] | None:
    """Count each request's tokens once beforehand, since `details` would slow the test."""

    def count(one: LoadRequest) -> int | None:
        request = endpoint.request(one.inputs, parameters | {"details": True})
        answer = endpoint.persist(request, wait)
        return None if answer.error else workload.generated_tokens(answer.reply)

    counted = [(one, n) for one, n in in_order(count, work, _COUNTING_CLIENTS) if n is not None]
    if counted and (failed := len(work) - len(counted)):
        if failed > MOST_ERRORS * len(work):
            return None  # the first step, with all of them, shows why
        warn(f"Requests that failed are left out: {failed} of {len(work)}.")
    return [replace(one, amount=tokens) for one, tokens in counted] or None


def _cost(step: LoadStep, unit: WorkUnit, price: float | None) -> float | None:
    return None if price is None or not step.rate else price / 3600 * unit.per_priced / step.rate


def _figure(value: float | None) -> str:
    """At least three digits that count, and no exponent."""
    if value is None:
        return "-"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value or 100)))}f}"


def _header(unit: WorkUnit, price: float | None) -> list[str]:
    rate = f"{unit.name.capitalize()}/s"
    names = ["Clients", "Requests", "Requests/s", rate, "Median ms", "95th percentile ms", "Errors"]
    return names + ([] if price is None else [f"Cost of {unit.priced}"])


def _row(step: LoadStep, unit: WorkUnit, price: float | None) -> list[str]:
    answered = None if step.rate is None else (step.requests - step.failed) / step.seconds
    rates = map(_figure, (answered, step.rate))
    cells = [str(step.clients), f"{step.requests:,}", *rates, *milliseconds(step.latency)]
    priced = [] if price is None else [_figure(_cost(step, unit, price))]
    return [*cells, f"{step.failed:,}", *priced]


def _verdict(steps: Sequence[LoadStep], unit: WorkUnit, price: float | None) -> list[str]:
    best, reason = best_step(steps), reason_to_stop(steps)
    clients = f"{best.clients} client{'s' * (best.clients > 1)}"
    lines = [f"The endpoint gives {_figure(best.rate)} {unit.name} a second, with {clients}."]
    if (cost := _cost(best, unit, price)) is not None:
        lines.append(
            f"At {price:g} an hour, {unit.priced} costs {_figure(cost)} if it is kept busy."
        )
    ending = f"{reason}." if reason else "that is the most allowed. --max-clients allows more."
    lines.append(f"The test ended at {steps[-1].clients} clients, since {ending}")
    errors = sum((Counter(step.errors) for step in steps), Counter[str]())
    return lines + [f"Failed {n:,} times: {said}" for said, n in errors.most_common(_ERRORS_SHOWN)]


def _plots(steps: Sequence[LoadStep], unit: WorkUnit) -> list[dict[str, Any]]:
    """A plot's lines hold (step's index, value). `part` is a round quarter of its axis."""
    timed = [(index, step.latency) for index, step in enumerate(steps) if step.latency]
    rates = [(index, step.rate) for index, step in enumerate(steps) if step.rate is not None]
    plots = {
        f"{unit.name.capitalize()} a second": {"Rate": rates},
        "Latency in milliseconds": {
            "Median": [(index, one.median_seconds * 1000) for index, one in timed],
            "95th percentile": [(index, one.p95_seconds * 1000) for index, one in timed],
        },
    }

    def part(lines: dict[str, list[tuple[int, float]]]) -> float:
        least = max(value for points in lines.values() for _, value in points) / 4 or 1
        power = 10.0 ** math.floor(math.log10(least))
        return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)

    return [{"title": title, "lines": lines, "part": part(lines)} for title, lines in plots.items()]


def _measure(
    endpoint: Endpoint,
    work: list[LoadRequest],
    parameters: dict[str, Any],
    unit: WorkUnit,
    options: LoadOptions,
) -> list[LoadStep]:
    requests = [endpoint.request(one.inputs, parameters) for one in work]

    def send(number: int) -> tuple[Answer, float]:
        return endpoint.send(requests[number % len(work)]), work[number % len(work)].amount

    steps, header = [], _header(unit, options.price)
    say("\n" + "  ".join(header))
    for step in climb(send, options.plan):
        steps.append(step)
        say("  ".join(map(str.rjust, _row(step, unit, options.price), map(len, header))))
    if (first := steps[0]).rate is None:
        commonest = max(first.errors, key=first.errors.__getitem__)
        raise Failure(
            f"{first.failed:,} of {first.requests:,} requests to {endpoint.shown} failed with one "
            f"client, so nothing was measured: {printable(commonest)}"
        )
    return steps


def load(folder: Folder, files: list[Path], options: LoadOptions) -> None:
    reports = Reports(options.reports, folder.name, files, options.parameter)
    if not options.dry_run:
        reports.begin()
    inputs = ProbeInputs(folder, files, options.table, options.parameter)
    endpoint = Endpoint(parse_url(options.url), options.token, options.plan.max_clients)
    work, unit = _choose_work(folder, inputs, options)
    _announce(work, unit, options.plan, endpoint.shown)
    if options.dry_run:
        return
    refuse_another_model(endpoint, folder, endpoint.wake(inputs.sample, {}, options.wait))
    if unit is TOKENS:
        if counted := _in_tokens(endpoint, work, inputs.parameters, options.wait):
            work = counted
        else:
            warn(f"{endpoint.shown} did not count tokens in `details`, so the rate is in texts.")
            unit = TEXTS
    _, root, fingerprint = endpoint.served() or (None, None, None)
    steps = _measure(endpoint, work, inputs.parameters, unit, options)
    best, verdict = best_step(steps), _verdict(steps, unit, options.price)
    verdict.append(f"The endpoint {serves(root, fingerprint)}.")
    say("\n" + "\n".join(map(printable, verdict)))
    report = {
        "url": endpoint.shown,
        "root": root,
        "fingerprint": fingerprint,
        "unit": unit.name,
        "batch": options.batch,
        "price_per_hour": options.price,
        "clients": best.clients,
        "rate": best.rate,
        "cost": _cost(best, unit, options.price),
        "cost_of": unit.priced,
        "saturated": reason_to_stop(steps) is not None,
        "steps": steps,
    }
    table = [_header(unit, options.price), *(_row(step, unit, options.price) for step in steps)]
    shown = {"verdict": verdict, "table": table, "plots": _plots(steps, unit)}
    reports.write(report, "load", **shown)
