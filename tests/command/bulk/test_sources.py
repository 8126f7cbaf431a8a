"""Compressed files, patterns, addresses and standard input."""

import gzip
import io
import json
import os
import resource
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from endpoint_handlers.sources import Source
from support.bulk import COMMAND, parquet, rows_of, workbook
from support.toy import read, write

TABLES = {"csv": "text\na\nbé\n", "tsv": "text\tn\na\t1\nbé\t2\n", "txt": "a\nbé\n"}
TABLES["jsonl"] = '{"text": "a"}\n"bé"\n'
CODECS = {"gz": "gzip", "zst": "zstd"}


@pytest.fixture
def store():
    memory = fsspec.filesystem("memory")
    yield memory
    memory.rm("/bucket", recursive=True)


def lengths(outcome):
    return [row["length"] for row in outcome.rows]


@pytest.mark.parametrize("ending", CODECS)
@pytest.mark.parametrize("kind", TABLES)
def test_a_compressed_shard_gives_a_compressed_one(run, lists, tmp_path, kind, ending):
    # In two parts, as `cat` or a parallel compressor leaves it.
    content = TABLES[kind].encode()
    parts = (pa.compress(one, CODECS[ending], asbytes=True) for one in (content[:3], content[3:]))
    write(tmp_path, {f"a.{kind}.{ending}": b"".join(parts), f"plain.{kind}": content})
    run(lists, f"a.{kind}.{ending}", "--out", "out/")
    (out,) = (tmp_path / "out").iterdir()
    assert out.name == f"a.{kind.replace('txt', 'tsv')}.{ending}"
    assert pa.input_stream(out).read().decode() == run(lists, f"plain.{kind}").out


def test_a_compressed_file_that_is_cut_off_is_named(run, lists, tmp_path):
    write(tmp_path, {"a.txt.gz": gzip.compress(os.urandom(9000).hex("\n").encode())[:-40]})
    assert "a.txt.gz cannot be read" in run(lists, "a.txt.gz", status=1).err
    assert "text format" in run(lists, "a.txt.gz", "--out", "b.xlsx.gz", status=1).err


def test_patterns(run, lists, tmp_path):
    write(tmp_path, {"x/1.txt": "a", "x/y/2.txt": "bb", "x/3.txt": "", "[x].txt": "ccc"})
    rows = run(lists, "x/**/*.txt", "--format", "csv").rows
    assert [(row["file"], row["length"]) for row in rows] == [("1.txt", "1"), ("y/2.txt", "2")]
    assert lengths(run(lists, "[x].txt", "--format", "csv")) == ["3"]
    assert "There is no file x/*.csv" in run(lists, "x/*.csv", status=1).err


def test_input_format_names_what_an_ending_does_not(run, lists, tmp_path):
    write(tmp_path, {"in/a.json.gz": gzip.compress(b'{"text": "abc"}')})
    assert json.loads(run(lists, "in", "--input-format", "jsonl").out)["length"] == 3
    assert "There are no tables in in" in run(lists, "in", status=1).err
    assert "must be one of" in run(lists, "in", "--input-format", "json", status=1).err


def test_more_shards_than_open_files(run, lists, tmp_path):
    write(tmp_path / "in", {f"{n}.jsonl": '"a"' for n in range(200)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 50, limits[1]))
    try:
        assert len(run(lists, "in").out.splitlines()) == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_addresses(run, lists, store, tmp_path):
    workbook("a.xlsx", S=[["text"], ["ccc"]])
    store.put("a.xlsx", "/bucket/other/a.xlsx")
    store.put(parquet("a.parquet", text=["a"]), "/bucket/shards/day=1/a.parquet")
    store.pipe("/bucket/shards/b.txt.gz", gzip.compress(b"bb"))
    assert lengths(run(lists, "memory://bucket/other/a.xlsx")) == ["3"]
    assert lengths(run(lists, "memory://bucket/*/*.gz", "--format", "csv")) == ["2"]
    run(lists, "memory://bucket/shards", "--out", "out")
    assert pq.read_table("out/day=1/a.parquet")["length"].to_pylist() == [1]
    assert lengths(run(lists, f"file://{tmp_path}/a.xlsx")) == ["3"]
    assert "no file memory://bucket/x.csv" in run(lists, "memory://bucket/x.csv", status=1).err
    assert "nope://a.csv cannot be read" in run(lists, "nope://a.csv", status=1).err
    assert "must be a path" in run(lists, "a.xlsx", "--out", "memory://bucket/", status=1).err


class DatasetRepo(BaseHTTPRequestHandler):
    """What the Hub's file system asks of a dataset whose files are at its top level."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, files = urlsplit(self.path).path, self.server.files
        if "/resolve/" in path:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = files[path.rpartition("/")[2]][first : last + 1]
        else:
            entry = {"type": "file", "oid": "0" * 40}
            tree = [entry | {"path": name, "size": len(one)} for name, one in files.items()]
            is_tree = "/tree/" in path
            body = json.dumps(tree if is_tree else {"id": "ann/jobs", "sha": "0" * 40}).encode()
        self.send_response(206 if "/resolve/" in path else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_a_dataset_on_the_hub(lists, tmp_path):
    shards = {f"{n}.parquet": parquet(tmp_path / f"{n}.parquet", text=["a" * n]) for n in (1, 2)}
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetRepo) as server:
        server.files = {name: file.read_bytes() for name, file in shards.items()}
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        logged_out = {"HF_TOKEN": "", "HF_HOME": str(tmp_path / "home")}
        line = [COMMAND, "run", lists, "hf://datasets/ann/jobs@main/*.parquet"]
        printed = subprocess.check_output(line, env=os.environ | hub | logged_out, text=True)
        server.shutdown()
    assert [(row["file"], row["length"]) for row in rows_of(printed)] == [
        ("1.parquet", "1"),
        ("2.parquet", "2"),
    ]


def test_an_archive(run, lists):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("zip/a.txt", "a")
        archive.write(parquet("b.parquet", text=["bb"]), "zip/b.parquet")
    rows = run(lists, "zip://zip/*::all.zip", "--format", "csv").rows
    assert [(row["file"], row["length"]) for row in rows] == [("a.txt", "1"), ("b.parquet", "2")]


def test_recordings_at_an_address(run, ears, store, tmp_path):
    store.pipe({"/bucket/calls/a.wav": b"one", "/bucket/calls/b/c.wav": b"two"})
    run(ears, "memory://bucket/calls/", "--out", "out")
    assert read(tmp_path / "out") == {"a.txt": b"one\n", "b/c.txt": b"two\n"}
    store.pipe("/bucket/list.csv", b"path\ncalls/a.wav\nmemory://bucket/calls/b/c.wav\nno.wav")
    rows = run(ears, "memory://bucket/list.csv", status=3).rows
    assert [row["text"] for row in rows] == ["one", "two", ""]


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("sftp://ann:secret@host/a.csv", "sftp://host/a.csv"),
        ("https://host/a.csv?signature=secret", "https://host/a.csv"),
        ("hf://datasets/a/b@main/a.csv", "hf://datasets/a/b@main/a.csv"),
    ],
)
def test_an_address_is_shown_without_its_secret(address, shown):
    assert (str(Source(address)), Source(address).kind) == (shown, "csv")


def test_standard_input(lists, tmp_path):
    def piped(content, *options):
        line = [COMMAND, "run", lists, "-", "--format", "csv", *options]
        done = subprocess.run(line, input=content, capture_output=True, check=True)
        return [row["length"] for row in rows_of(done.stdout.decode())]

    assert piped(b"text\na,b\n") == ["4", "3"]
    pq.write_table(pa.table({"text": ["abc"]}), stream := io.BytesIO())
    assert piped(stream.getvalue(), "--input-format", "parquet") == ["3"]
