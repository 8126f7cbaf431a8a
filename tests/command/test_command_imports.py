"""The command's imports go one way, lazy ones included."""

import graphlib
import sys

import pytest

from endpoint_handlers.project.folders import list_files
from endpoint_handlers.project.imports import Modules
from endpoint_handlers.tables import formats
from endpoint_handlers.tables.table import Reading
from support.handlers import ROOT

# The packages that each may import. Any may import the modules at the top, except `cli`.
MAY_IMPORT = {
    "probe": {"bulk", "client", "tables", "project"},
    "live": {"client", "project"},
    "playground": {"client", "project"},
    "bulk": {"client", "tables", "project"},
    "client": {"project"},
    "tables": set(),
    "hub": {"check", "client", "project"},
    "check": {"project"},
    "project": set(),
}


@pytest.fixture(scope="module")
def imported():
    """The files that each file imports, by their paths inside the package."""
    files = list_files(ROOT / "scripts/endpoint_handlers")
    modules = Modules({name: file for name, file in files.items() if "template" not in name})
    graph = {}
    for file, imports in modules.imports.items():
        own = (one for one in imports if one.package == "endpoint_handlers")
        names = (f"{one.module}.{name}" for one in own for name in one.names or ["*"])
        paths = [name.partition(".")[2] for name in names]
        graph[file] = {modules.file_of(x) or modules.file_of(x.rpartition(".")[0]) for x in paths}
    return graph


def package(file):
    return file.partition("/")[0] if "/" in file else None


def test_each_package_imports_only_those_below_it(imported):
    assert set(map(package, imported)) == {None, *MAY_IMPORT}
    graphlib.TopologicalSorter(MAY_IMPORT).prepare()
    for file in imported.keys() - {"cli.py"}:
        allowed = {None, package(file), *MAY_IMPORT.get(package(file), ())}
        assert set(map(package, imported[file])) <= allowed, file


def test_the_client_writes_no_file(imported):
    for file in imported:
        assert package(file) != "client" or not imported[file] & {"outputs.py", "file_names.py"}


def test_no_modules_form_a_cycle(imported):
    assert {*graphlib.TopologicalSorter(imported).static_order()} == imported.keys()


@pytest.mark.parametrize("kind", formats.TABLE_FORMATS)
def test_each_registered_format_reads_what_it_writes(tmp_path, imported, kind):
    rows, file = [{"id": "a", "text": "one, two"}], tmp_path / f"a.{kind}"
    formats.write_table(file, kind, ["id", "text"], rows)
    assert [values for _, values, _, _ in formats.read_table(file, Reading())] == rows
    # The registry imports it by name, which the graph does not show.
    module = sys.modules[type(formats.table_format(kind)).__module__]
    source = module.__file__.rpartition("endpoint_handlers/")[2]
    graphlib.TopologicalSorter(imported | {"tables/formats.py": {source}}).prepare()
