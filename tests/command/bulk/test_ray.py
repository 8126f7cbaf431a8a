"""`run --ray`, on real clusters on loopback."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess

import psutil
import pyarrow.parquet as pq
import pytest

from endpoint_handlers.bulk.cluster import worker_resources
from support.bulk import COMMAND, lists_folder, parquet
from support.data_engines import engines_environment, two_nodes
from support.handlers import ROOT
from support.server import wait_until
from support.toy import read, write


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ray", "local", "--out", "b.csv"], "Give --out a folder"),
        (["--ray", "local", "--out", "b/", "--truth", "id"], "--truth cannot go with --ray"),
        (["--ray", "lcoal", "--out", "b/"], "must be auto, local, or"),
        (["--workers", 2], "--workers needs --ray"),
    ],
)
def test_a_mistake_needs_no_cluster(run, lists, arguments, message):
    assert message in run(lists, parquet("a.parquet", text=["a"]), *arguments, status=1).err


def test_a_wrong_address_fails_at_once(run, lists):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = ("--out", "b/", "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
        assert (
            "Could not reach"
            in run(lists, parquet("a.parquet", text=["a"]), *options, status=1).err
        )


@pytest.mark.parametrize(
    ("cluster", "settings", "expected"),
    [
        ({"CPU": 8}, {}, (1, 0, 8)),
        ({"CPU": 8}, {"THREADS": "3"}, (3, 0, 2)),
        ({"CPU": 64, "GPU": 2}, {}, (4, 1, 2)),
        ({"CPU": 4, "GPU": 4}, {}, (1, 1, 4)),
        ({"CPU": 8, "GPU": 2}, {"DEVICE": "cpu"}, (1, 0, 8)),
        ({}, {"DEVICE": "cuda"}, (1, 1, 0)),
    ],
)
def test_what_each_worker_gets(monkeypatch, cluster, settings, expected):
    for name in ("THREADS", "DEVICE"):
        monkeypatch.setenv(name, settings.get(name, ""))
    assert worker_resources(cluster) == expected


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return os.environ | engines_environment() | {"LOADS": str(tmp_path / "loads")}


def finished(line, environment, status=0):
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stderr


@pytest.mark.long
def test_a_node_and_then_the_driver_are_killed(tmp_path, environment):
    shards, size, out = 16, 40, tmp_path / "out"
    for shard in range(shards):
        ids = range(shard * size, (shard + 1) * size)
        parquet(f"in/{shard:02}.parquet", 16, id=ids, text=["x" * (1 + n % 7) for n in ids])

    def whole():
        return {file.name: file.stat().st_mtime_ns for file in out.glob("[!.]*")}

    def loads():
        return (tmp_path / "loads").read_text().splitlines() if whole() else []

    with two_nodes(environment | {"PAUSE": "0.2"}) as (address, kill_a_node):
        line = [COMMAND, "run", lists_folder(tmp_path), "in", "--out", "out", "--ray", address]
        with subprocess.Popen(line, env=environment) as driver:
            wait_until(lambda: len(whole()) >= shards // 2 and len(loads()) == 2, 120)
            kill_a_node()
            count = len(whole())
            wait_until(lambda: len(whole()) >= count + 2, 120)
            driver.send_signal(signal.SIGKILL)
        before = whole()
        assert len(before) < shards and len(loads()) == 2
        assert all(pq.read_table(out / name).num_rows == size for name in before)
        assert "the parameters changed" in finished([*line, "-p", "scale=2"], environment, 1)
        assert "Resuming after" in finished(line, environment)
    assert len(before.items() - whole().items()) <= 1  # the driver may not have heard of the last
    assert sorted(os.listdir(out)) == sorted(os.listdir("in"))
    table = pq.read_table(out)
    assert table["id"].to_pylist() == list(range(shards * size))
    assert table["length"].to_pylist() == [1 + n % 7 for n in range(shards * size)]
    assert [line.split()[1:] for line in loads()] == [["'1'", "''"]] * 3


@pytest.mark.long
def test_a_bad_shard_is_named_and_only_it_runs_again(tmp_path, environment):
    files = {
        "a.jsonl": '"one"\n"refused"',
        "b.jsonl": b"\xff",
        "c.jsonl": '"refused"',
        "d.jsonl": "",
    }
    write(tmp_path / "in", files)
    line = [COMMAND, "run", lists_folder(tmp_path), "in", "--out", "out", "--ray", "local"]
    line += ["--format", "parquet", "--cache", "cache.db", "--workers", "1"]
    err = finished(line, environment, 1)
    assert "b.jsonl, line 1: the byte 0xFF" in err and "1 of 4 shards have no output" in err
    assert "a.jsonl, line 2: That text is refused" in err
    write(tmp_path / "in", {"b.jsonl": '"three"'})
    err = finished(line, environment, 3)
    assert "Resuming after 3 of 4" in err and "2 of 4 rows failed" in err
    assert pq.read_table("out")["length"].to_pylist() == [3, None, 5, None]
    assert pq.read_schema("out/c.parquet") == pq.read_schema("out/b.parquet")


@pytest.mark.long
def test_recordings_on_a_local_cluster_that_listens_on_loopback(tmp_path, ears, environment):
    write(tmp_path / "in", {"a.wav": "one", "a.mp3": "two", "b/c.wav": "noise", "d.wav": "four"})
    line = [COMMAND, "run", ears, "in", "--out", "out", "--ray", "local"]
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], environment["RAY_USAGE_STATS_ENABLED"]
    hosts, programs = set(), set()
    with psutil.Popen(line, env=environment) as driver:

        def has_ended():
            with contextlib.suppress(psutil.Error):
                for process in [driver, *driver.children(recursive=True)]:
                    programs.update(process.cmdline())
                    for one in process.net_connections():
                        hosts.update(end.ip for end in (one.laddr, one.raddr) if end)
            return driver.poll() is not None

        wait_until(has_ended, 200)
    assert driver.returncode == 3
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("UsageStatsHead" in word for word in programs)
    assert read(tmp_path / "out") == {
        "a.mp3.txt": b"two\n",
        "a.wav.txt": b"one\n",
        "d.txt": b"four\n",
    }


@pytest.mark.long
def test_a_worker_gets_the_gpu_that_ray_assigned(tmp_path, environment):
    """Ray is only told that the first node has one."""
    with two_nodes(environment, gpus=1) as (address, _):
        source = parquet("a.parquet", text=["a"])
        line = [COMMAND, "run", lists_folder(tmp_path), source, "--out", "out", "--ray", address]
        finished(line, environment)
    assert (tmp_path / "loads").read_text().split()[1:] == ["'1'", "'0'"]


@pytest.mark.long
def test_the_guides_command_gives_what_one_machine_does(tmp_path, environment):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (command,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/adverts.md").read_text(), re.DOTALL)
    line = [COMMAND, *shlex.split(command.replace("\\\n", ""))[1:]]
    del environment["HF_HUB_OFFLINE"]
    finished(line, environment)
    place = line.index("--out")
    finished([*line[:place], "--out", "here/", *line[place + 6 :]], environment)
    on_ray, here = (pq.read_table(out) for out in ("on-ray", "here"))
    assert on_ray.schema == here.schema and len(here) == 8
    assert on_ray.to_pylist() == [pytest.approx(row, abs=0.02) for row in here.to_pylist()]
