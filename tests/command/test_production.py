"""docs/production.md: its commands run, and its alerts fire on the metrics that the server has."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from bench.servers import free_port
from shared.serving.metrics import Metrics
from shared.stats import EngineStats
from support import host, whisper
from support.handlers import ROOT
from support.server import serving, wait_until

GUIDE, RULES = ROOT / "docs/production.md", ROOT / "docs/examples/alerts.yml"
ALERTS = {
    rule["alert"]: rule["expr"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
}


def test_the_rules_name_only_metrics_and_labels_that_the_server_has(monkeypatch):
    monkeypatch.setattr("shared.serving.metrics.fallbacks", {"float16"})
    metrics = Metrics(type("Handler", (), {"stats": EngineStats()})(), "toy")
    metrics.requests.labels("/", 200).inc()
    metrics.seconds.labels("/").observe(1)
    families = text_string_to_metric_families(generate_latest(metrics.registry).decode())
    served = {sample.name: {*sample.labels} for family in families for sample in family.samples}
    for expression in ALERTS.values():
        names = re.findall(r"\b(?:endpoint|process)_\w+", expression)
        labels = {*re.findall(r"(\w+)=~?\"", expression)}
        labels.update(*(group.split(", ") for group in re.findall(r"by \((.*?)\)", expression)))
        assert labels <= {"job", "instance"}.union(*(served[name] for name in names)), expression
    assert re.findall(r"(?m)^\| `(Endpoint\w+)`", GUIDE.read_text()) == [*ALERTS]


def test_promtool_finds_each_alert_firing_in_its_incident_alone(tmp_path):
    requests, seconds = "endpoint_requests_total", "endpoint_request_seconds_bucket"
    healthy = {
        'up{job="endpoint"}': "1+0",
        f'{requests}{{status="200"}}': "0+100",
        f'{requests}{{status="500"}}': "0+1",
        f'{requests}{{status="429"}}': "5+0",
        "endpoint_sequences_waiting": "0+0",
        f'{seconds}{{le="10"}}': "0+100",
        **{f'{seconds}{{le="{bound}"}}': "0+100" for bound in ("100", "+Inf")},
    }
    incidents = {
        None: {},
        "EndpointDown": {'up{job="endpoint"}': "0+0"},
        "EndpointFailing": {f'{requests}{{status="500"}}': "0+5"},
        "EndpointQueueFull": {f'{requests}{{status="429"}}': "0+1"},
        "EndpointBacklog": {"endpoint_sequences_waiting": "3+0"},
        "EndpointSlow": {f'{seconds}{{le="10"}}': "0+50"},
        "EndpointFallback": {'endpoint_fallback{part="float16"}': "1+0"},
    }
    assert [*incidents] == [None, *ALERTS]
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "40m"}
    tests = []
    for alert, changes in incidents.items():
        series = [{"series": s, "values": f"{v}x40"} for s, v in (healthy | changes).items()]
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        checks = [firing | {"exp_samples": expected}]
        tests.append({"interval": "1m", "input_series": series, "promql_expr_test": checks})
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    host.run("promtool", "check", "rules", RULES, cwd=tmp_path)
    assert "SUCCESS" in host.run("promtool", "test", "rules", "test.yml", cwd=tmp_path).stdout


def open_playground(words):
    port = free_port()
    command = [
        Path(sys.executable).with_name(words[0]),
        *words[1:],
        "--port",
        str(port),
        "--no-browser",
    ]

    def page():
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/playground")
        except httpx2.TransportError:
            assert proxy.poll() is None

    with subprocess.Popen(command) as proxy:
        try:
            return wait_until(page).raise_for_status().text
        finally:
            proxy.terminate()


@pytest.fixture(scope="module")
def tiny():
    """Fetched before the stand-in Hub is up."""
    return whisper.folder(whisper.TINY)


@pytest.mark.long
def test_the_guides_commands_run_and_print_what_it_shows(
    tiny, cli, hub, endpoints, tmp_path, monkeypatch
):
    for name in ("docs", "whisper_vllm"):
        (tmp_path / name).symlink_to(ROOT / name)
    hub.mirror("openai/whisper-tiny", tiny)
    cli("publish", "whisper_vllm", "--repo", "acme/speech", "--weights", "openai/whisper-tiny")

    def run(line):
        words = shlex.split(os.path.expandvars(line))
        if words[0] == "export":
            name, _, value = line.removeprefix("export ").partition("=")
            monkeypatch.setenv(name, run(f"echo {value}").strip())
            return ""
        if words[0] != "endpoint-handlers":
            return host.run("bash", "-o", "pipefail", "-c", line, cwd=tmp_path).stdout
        if words[1] == "playground":
            return open_playground(words)
        # In this process, since only here can the platform's address be replaced.
        if words[-2] == ">":
            (tmp_path / words[-1]).write_text(cli(*words[1:-2]).stdout)
            return ""
        return cli(*words[1:]).output

    with serving("whisper_vllm", str(tiny), LOG_FORMAT="json", KEEPALIVE_SECONDS="15") as server:
        endpoints.address = server.url
        for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", GUIDE.read_text()):
            lines = block.replace("\\\n", " ").splitlines()
            if language == "sh":
                printed = "".join(map(run, lines))
                continue
            for line in set(lines) - {"..."}:  # the guide's weights are larger
                assert re.sub(r"\d\.\d GB", "", line) in re.sub(r"\d\.\d GB", "", printed)
        fingerprint = server.http.get("/v1/models").json()["data"][0]["fingerprint"]
    assert fingerprint and fingerprint in (tmp_path / "endpoint.json").read_text()
    made = endpoints.settings["acme/speech"]
    assert (made["type"], made["compute"]["scaling"]["maxReplica"]) == ("private", 4)
