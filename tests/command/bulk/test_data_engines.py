"""The same rows through each real engine, and each engine's Parquet through `run`."""

import json
import os
import subprocess
import sys
import sysconfig

import pyarrow.parquet as pq
import pytest

from support import classifier
from support.bulk import COMMAND, lists_folder, parquet
from support.data_engines import SPARK, engines_environment
from support.handlers import ROOT

pytestmark = pytest.mark.long

START = """
import json, sys
import endpoint_handlers
assert "site-packages" in endpoint_handlers.__file__
model = endpoint_handlers.Model("bert_oja_skillless", weights=sys.argv[1])
"""
CALLERS = {
    "pandas": """
import pandas
rows = json.loads(model(pandas.read_parquet("in")).to_json(orient="records"))
""",
    "datasets": """
import datasets
dataset = datasets.Dataset.from_parquet("in/*", cache_dir="cache")
model(["The parent has loaded it before the fork."])
rows = dataset.map(model, batched=True, batch_size=4, num_proc=2).to_list()
""",
    "ray": """
from endpoint_handlers.bulk.cluster import local_cluster_settings
with local_cluster_settings():
    import ray
    ray.init("local", num_cpus=2, include_dashboard=False)
ray.data.read_parquet("in").map_batches(model).write_parquet("out")
import pyarrow.parquet
rows = pyarrow.parquet.read_table("out").to_pylist()
""",
    "spark": f"""{SPARK}
from pyspark.sql.pandas.types import from_arrow_schema
frame = spark.read.parquet("in")
schema = from_arrow_schema(model(frame.limit(0).toArrow()).schema)
rows = frame.mapInArrow(lambda batches: map(model, batches), schema).toArrow().to_pylist()
""",
}


def call(*line, cwd, **changes):
    environment = os.environ | engines_environment() | {"DTYPE": "float32"} | changes
    done = subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The programs of an environment that has the wheel, and this one's dependencies."""
    home = tmp_path_factory.mktemp("home")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home, cwd=ROOT)
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=home)
    (site,) = home.glob("env/lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    options = ("--no-deps", "--ignore-installed", *home.glob("*.whl"))
    call(home / "env/bin/python", "-m", "pip", "install", *options, cwd=home)
    return home / "env/bin"


@pytest.fixture(scope="module")
def weights():
    return classifier.tiny(problem_type="multi_label_classification")


def write_shards(folder):
    texts = [None] * 4 + [f"{text} {n}" for n in range(3) for text in classifier.SENTENCES]
    for start in range(0, len(texts), 12):
        part = texts[start : start + 12]
        parquet(folder / f"in/{start:02}.parquet", id=range(start, start + len(part)), text=part)


@pytest.fixture(scope="module")
def expected(installed, weights, tmp_path_factory):
    write_shards(folder := tmp_path_factory.mktemp("run"))
    arguments = ("run", "bert_oja_skillless", "in", "--out", "out", "--weights", weights)
    call(installed / "endpoint-handlers", *arguments, cwd=folder)
    rows = pq.read_table(folder / "out").to_pylist()
    best = classifier.reference(weights, [row["text"].strip() for row in rows[4:]]).argmax(1)
    assert [row["label"] for row in rows[4:]] == [f"LABEL_{n}" for n in best]
    return rows


@pytest.mark.parametrize("engine", CALLERS)
def test_each_engine_gives_the_labels_of_run(installed, weights, expected, engine, tmp_path):
    write_shards(tmp_path)
    program = f"{START}{CALLERS[engine]}json.dump(rows, open('rows.json', 'w'))"
    python = installed / "python"
    call(python, "-c", program, weights, cwd=tmp_path, PYSPARK_PYTHON=str(python))
    rows = sorted(json.loads((tmp_path / "rows.json").read_text()), key=lambda row: row["id"])
    assert [row.pop("labels") for row in rows] == [row["labels"] for row in expected]
    for row, wanted in zip(rows, expected, strict=True):
        assert row == pytest.approx(
            {name: wanted[name] for name in {*wanted} - {"labels"}}, abs=1e-5
        )


# Each writes a.parquet, runs the command, and reads both files itself.
WRITERS = {
    "polars": """
import datetime, decimal, polars as pl
frame = pl.DataFrame({
    "text": ["a", None], "kind": ["x", None], "size": ["S", None],
    "pay": [decimal.Decimal("1.10"), None], "nested": [[{"a": "b", "n": [1]}], None],
    "at": [datetime.datetime(2026, 3, 29), None], "took": [datetime.timedelta(1), None],
    "pair": [[1, 2], [3, 4]],
}).with_columns(
    pl.col("kind").cast(pl.Categorical), pl.col("size").cast(pl.Enum(["L", "S"])),
    pl.col("at").dt.replace_time_zone("Europe/Paris"), pl.col("pair").cast(pl.Array(pl.Int8, 2)),
)
frame.write_parquet("in/a.parquet")
run()
out = pl.read_parquet("out/a.parquet")
assert out.select(frame.columns).schema == frame.schema, out.schema
assert out.select(frame.columns).equals(frame) and out["length"].to_list() == [1, None]
""",
    "duckdb": """
import duckdb
duckdb.sql("SET autoinstall_known_extensions = false")
duckdb.sql('''COPY (
    SELECT 'a' AS text, 1.10::DECIMAL(4, 2) AS small, 2.5::DECIMAL(38, 10) AS large,
        'S'::ENUM('L', 'S') AS size, [{'a': 'b', 'n': [1, NULL]}] AS nested, MAP {'k': 1} AS extra,
        TIMESTAMPTZ '2026-03-29 01:30:00+02' AS moment, TIMESTAMP_NS '2026-03-29' AS fine,
        uuid() AS id, '{"a": 1}'::JSON AS doc, 7::UTINYINT AS tiny, TIME '01:02:03' AS clock
) TO 'in/a.parquet' ''')
run()
source, out = (duckdb.read_parquet(f"{folder}/a.parquet") for folder in ("in", "out"))
assert out.types[:-3] == source.types, out.types
assert not out.select(*source.columns).except_(source).select("text").fetchall()
assert out.select("length").fetchall() == [(1,)]
""",
    "spark": f"""{SPARK}
spark.sql('''
    SELECT 'a' AS text, 1.10 AS pay, array(named_struct('a', 'b', 'n', array(1, NULL))) AS nested,
        map('k', TIMESTAMP '2026-03-29 01:30:00') AS extra, DATE '2026-01-02' AS day,
        TIMESTAMP '9999-12-31 01:30:00.000001' AS moment,
        TIMESTAMP_NTZ '2026-03-29 02:30:00' AS wall,
        CAST(1 AS TINYINT) AS tiny, INTERVAL '1' DAY AS took
''').write.mode("overwrite").parquet("in")
run()
source, out = spark.read.parquet("in"), spark.read.parquet("out")
assert out.select(source.columns).schema == source.schema, out.schema
assert out.select(source.columns).toJSON().collect() == source.toJSON().collect()
assert [row.length for row in out.collect()] == [1]
""",
}


@pytest.mark.parametrize("engine", WRITERS)
def test_each_engines_parquet_keeps_its_schema(engine, tmp_path):
    (tmp_path / "in").mkdir()
    start = "import subprocess, sys\ndef run(): subprocess.run(sys.argv[1:], check=True)\n"
    line = (COMMAND, "run", lists_folder(tmp_path), "in", "--out", "out")
    call(sys.executable, "-c", start + WRITERS[engine], *line, cwd=tmp_path)
    source, out = pq.read_table(tmp_path / "in").schema, pq.read_table(tmp_path / "out").schema
    # Beside Spark's INT96 times, pyarrow can only write the others so too, and reads those as ns.
    assert all(out.field(field.name) == field for field in source if field.name != "wall")
