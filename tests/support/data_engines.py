"""Ray, Spark, Polars and DuckDB, which are too large for every install. They run in children."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys

from support.handlers import ROOT

REQUIREMENTS = ROOT / "tests/command/bulk/requirements.txt"
FOLDER = ROOT / ".venv-engines"

SPARK = """
from pyspark.sql import SparkSession
spark = (
    SparkSession.builder.master("local[2]")
    .config("spark.ui.enabled", "false")
    .config("spark.driver.host", "127.0.0.1")
    .config("spark.sql.session.timeZone", "UTC")
    .getOrCreate()
)
"""
_CLUSTER = """
import sys
from endpoint_handlers.bulk.cluster import local_cluster_settings

with local_cluster_settings():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    size = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    cluster.add_node(include_dashboard=False, num_gpus=int(sys.argv[1]), **size)
    second = cluster.add_node(**size)
print(cluster.address, flush=True)
try:
    for line in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
        print("killed", flush=True)
finally:
    cluster.shutdown()
"""


def engines_environment():
    """Variables for a child that imports the engines, and keeps them on loopback and silent."""
    installed = FOLDER / ".installed"
    if not installed.exists() or installed.read_bytes() != REQUIREMENTS.read_bytes():
        shutil.rmtree(FOLDER, ignore_errors=True)
        options = ["--quiet", "--no-compile", "--no-deps", "--target", FOLDER, "-r", REQUIREMENTS]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        shutil.copy(REQUIREMENTS, installed)
    return {
        "PYTHONPATH": str(FOLDER),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
    }


@contextlib.contextmanager
def two_nodes(environment, gpus=0):
    """The address of a Ray cluster of two one-core nodes, and a function that kills the second."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", _CLUSTER, str(gpus)]
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as cluster:

        def kill():
            print(file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "killed\n"

        yield cluster.stdout.readline().strip(), kill
