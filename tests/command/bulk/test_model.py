"""`endpoint_handlers.Model`, from a user's program."""

import gc
import io
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import soundfile

from endpoint_handlers import Failure, Model
from endpoint_handlers.bulk.items import recording_item
from support import classifier
from support.audio import clip_file
from support.bulk import Container, ears_folder, handler_of, lists_folder
from support.server import wait_until
from support.toy import write
from support.whisper import TINY, folder

TEXTS = [" one ", None, "refused", "three"]
LENGTHS = [3, None, None, 5]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Model(lists_folder(tmp_path_factory.mktemp("models"))) as model:
        yield model


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """The process id, THREADS and visible GPUs of each time that the model has loaded."""
    monkeypatch.setenv("LOADS", str(log := tmp_path / "loads"))
    for name in ("THREADS", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    log.touch()
    return lambda: [line.split() for line in log.read_text().splitlines()]


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", [list, iter, pa.array, pd.Series, lambda x: np.array(x, object)])
def test_a_list_gives_a_list_of_dicts(model, kind):
    rows = model(kind(TEXTS))
    assert [row["length"] for row in rows] == LENGTHS
    assert [row["error"] for row in rows] == [None, None, "That text is refused", None]


def test_numpy_strings_and_what_is_not_text(model):
    assert [row["length"] for row in model(np.array(["a", "bb"]))] == [1, 2]
    assert [row["error"] for row in model([1, "a"])] == ["It is int, not text", None]
    for wrong in ("a text", {"text": "one row"}, 7):
        with pytest.raises(TypeError, match="takes a list"):
            model(wrong)
    with pytest.raises(Failure, match="no column 'text', only 'body'"):
        model({"body": ["a"]})


def test_each_table_comes_back_as_its_own_kind(model):
    columns = {"Text": TEXTS, "length": [0] * 4}
    for table in (pa.table(columns), pa.record_batch(columns)):
        out = model(table)
        assert type(out) is type(table) and out.select(list(columns)) == table
        assert out["result_length"].to_pylist() == LENGTHS
    assert model(columns)["result_length"] == LENGTHS and list(columns) == ["Text", "length"]
    assert list(model({"text": np.array(TEXTS, object)})["length"]) == LENGTHS
    frame = pd.DataFrame(columns, index=[7, 7, 1, 0])
    out = model(frame)
    pd.testing.assert_frame_equal(out[list(columns)], frame)
    assert list(out["result_length"].fillna(0)) == [3, 0, 0, 5]


def test_the_columns_do_not_depend_on_the_batch(model):
    batches = ([], [None], ["refused"], ["fine"])
    (schema,) = {model(pa.table({"text": pa.array(one, pa.string())})).schema for one in batches}
    assert schema.types == [pa.string(), pa.int64(), pa.int64(), pa.string()]


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(model, [["x" * n] for n in range(1, 40)])
    assert [reply[0]["length"] for reply in replies] == list(range(1, 40))


def test_datasets_forks_a_model_that_has_been_called(lists, loads):
    texts = [None, None, "a", "refused", "bb", "ccc", "dddd", "crash"]
    dataset = datasets.Dataset.from_dict({"id": range(8), "text": texts})
    with Model(lists) as model:
        model(["first, in the parent"])
        out = dataset.map(model, batched=True, batch_size=2, num_proc=2, remove_columns="text")
        assert model(["still"])[0]["length"] == 5
    assert list(out["length"]) == [None, None, 1, None, 2, 3, 4, None]
    assert out.column_names == ["id", "length", "mates", "error"] and out[3]["error"]
    parent, *workers = loads()
    assert parent[1] == "None" and {threads for _, threads, _ in workers} == {"'1'"}
    assert len(workers) <= 2
    wait_until(lambda: all(has_ended(pid) for pid, _, _ in loads()))


def test_it_loads_once_for_all_its_copies_with_the_workers_cores(lists, loads, monkeypatch):
    model = Model(lists)
    stored = pickle.dumps(model)
    assert not loads()
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    for _ in range(3):
        pickle.loads(stored)(["a"])
        gc.collect()
    ((pid, *settings),) = loads()
    model.close()
    assert settings == ["'3'", "'2'"] and has_ended(pid)


def test_two_models_leave_the_program_as_it_was(lists, toy, tmp_path):
    program = f"""
import os, sys
import endpoint_handlers
assert not {{"numpy", "typer", "tqdm"}} & sys.modules.keys()
import shared
before = dict(os.environ), list(sys.path)
first = endpoint_handlers.Model({str(lists)!r}, parameters={{"scale": 2}})
second = endpoint_handlers.Model({str(toy)!r})
print(first(["good"])[0]["length"], second(["good"])[0]["label"], shared.MINE)
assert before == (dict(os.environ), sys.path) and "torch" not in sys.modules
"""
    write(tmp_path, {"shared.py": "MINE = 1", "program.py": program})
    printed = subprocess.check_output([sys.executable, "program.py"], cwd=tmp_path, text=True)
    assert printed == "8.0 positive 1\n"


def test_a_busy_model_ends_with_a_program_that_is_killed(lists, loads):
    program = f"import endpoint_handlers as e; e.Model({str(lists)!r})(['a'])"
    environment = os.environ | {"PAUSE": "600"}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as process:
        wait_until(loads)
        process.kill()
    wait_until(lambda: has_ended(loads()[0][0]))


def test_a_model_that_dies_is_loaded_again(lists, loads, monkeypatch):
    monkeypatch.setenv("DIE_AT", "fatal")
    with Model(lists, threads=2) as model:
        with pytest.raises(Failure, match="The model has stopped"):
            model(["fatal"])
        model(["a"])
        os.kill(int(loads()[1][0]), signal.SIGKILL)
        # It shows as a zombie before its last thread has ended, and only then can it be reaped.
        wait_until(lambda: not model._process.alive)
        assert model(["a"])[0]["length"] == 1
    assert [threads for _, threads, _ in loads()] == ["'2'"] * 3


def test_mistakes_are_raised(lists):
    with pytest.raises(Failure, match="There is no model"):
        Model("nothing")
    with pytest.raises(Failure, match="cannot go with"):
        Model(lists, weights="w", url="http://127.0.0.1")
    with Model(lists, parameters={"sclae": 2}) as model, pytest.raises(Failure, match="sclae"):
        model(["a"])


def test_an_endpoint_and_pairs(tmp_path):
    pairs = lists_folder(tmp_path, run="pairs = true")
    with (
        Container(handler_of(pairs), token="secret").serving() as stand_in,
        Model(pairs, url=stand_in.url, token="secret", column="a", pair_column="b") as model,
    ):
        assert model({"a": ["x", "y"] * 9, "b": ["z", None] * 9})["length"] == [5, 1] * 9
        assert model([{"text": "x", "text_pair": "z"}])[0]["length"] == 5
        assert "secret" not in repr(model) + repr(model.spec)


def test_speech(tmp_path):
    file = write(tmp_path, {"a.wav": "one"}) / "a.wav"
    items = [file, str(file), b"two", {"bytes": b"three", "path": "x"}, {"path": str(file)}]
    bad = [b"noise", "no.wav", 7, {"array": "x", "sampling_rate": 8000}]
    audio = pa.table({"audio": [{"bytes": b"four", "path": None}]})
    dataset = datasets.Dataset(audio).cast_column("audio", datasets.Audio())
    with Model(ears_folder(tmp_path)) as model:
        rows = model([*items, *bad])
        out = dataset.map(model, batched=True)
    assert [row["text"] for row in rows[:5]] == ["one", "one", "two", "three", "one"]
    assert all(row["error"] and row["text"] is None for row in rows[5:])
    assert list(out["text"]) == ["four"] and out.features["audio"] == datasets.Audio()


@pytest.mark.parametrize("shape", [(80,), (2, 80), (80, 2)])
def test_an_array_of_samples_is_sent_without_loss(shape):
    samples = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    item = recording_item("", "", {"array": samples, "sampling_rate": 8000}, None)
    heard, rate = soundfile.read(io.BytesIO(item.content), dtype="float32")
    assert rate == 8000 and np.array_equal(heard, samples.T if shape[0] == 2 else samples)


@pytest.mark.long
def test_whisper_and_the_classifier_in_one_program():
    file = clip_file("en-conf-onlyperson")
    samples, rate = soundfile.read(file)
    audio = pa.table(
        {"audio": [{"bytes": content, "path": None} for content in (file.read_bytes(), b"x")]}
    )
    dataset = datasets.Dataset(audio).cast_column("audio", datasets.Audio())
    parameters = {"language": "en", "return_timestamps": True}
    with (
        Model("whisper_fr", folder(TINY), parameters=parameters) as ears,
        Model("bert_oja_skillless", classifier.tiny()) as labeller,
    ):
        good, bad = dataset.map(ears, batched=True, remove_columns="audio").map(
            labeller, batched=True
        )
        (decoded,) = ears([{"array": samples, "sampling_rate": rate}])
    assert "only person" in good["text"] and decoded["text"] == good["text"] and good["chunks"]
    assert (
        good["label"] == f"LABEL_{classifier.reference(classifier.tiny(), [good['text']]).argmax()}"
    )
    assert bad["error"] and bad["label"] is None
