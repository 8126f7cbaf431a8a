import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.errors import RequestError, StartupError
from shared.options import Parameters
from shared.settings import Settings

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


def given_as(value):
    return Parameters({"parameters": {"x": value}})


def test_query_strings_are_read_as_their_types():
    assert given_as("0.7").number("x", 0, 0, 1) == 0.7
    assert given_as("True").flag("x", False) is True
    assert given_as("-1").integer("x", 0, -5, 5) == -1
    assert given_as("0" * 5000 + "3").integer("x", 0, 0, 5) == 3
    assert given_as(4.0).integer("x", 0, 0, 5) == 4
    assert given_as(str(2**63 - 1)).integer("x", 0, 0, 2**63 - 1) == 2**63 - 1
    assert given_as(2024).text("x", "", 10) == "2024"
    assert given_as(" Sigmoid").choice("x", None, ["sigmoid"]) == "sigmoid"


@pytest.mark.parametrize("data", [{}, {"parameters": None}, {"parameters": {"x": None}}])
def test_absent_and_null_give_the_default(data):
    assert Parameters(data).integer("x", 3, 0, 9) == 3


def test_nested_parameters_count_and_the_outer_win():
    nested = {"generate_kwargs": {"a": 1, "b": 1}, "generation_parameters": {"c": 3}}
    data = {"parameters": {"b": 2, **nested}}
    before = copy.deepcopy(data)
    parameters = Parameters(data)
    assert [parameters.integer(name, 0, 0, 9) for name in "abc"] == [1, 2, 3]
    parameters.finish(strict=True)
    assert data == before


@pytest.mark.parametrize("value", [3, "nan", "inf", True, [1], "", 10**5000], ids=type)
def test_a_refusal_names_the_parameter_and_what_is_allowed(value):
    with pytest.raises(RequestError, match="x must be a number between 0 and 1, got"):
        given_as(value).number("x", 0, 0, 1)


@given(JSON)
def test_any_value_is_read_as_the_right_type_or_refused(value):
    readers = [
        (int, lambda p: p.integer("x", 1, 0, 9)),
        (float, lambda p: p.number("x", 1.0, 0, 9)),
        (bool, lambda p: p.flag("x", True)),
        (str, lambda p: p.text("x", "", 9)),
        (str, lambda p: p.choice("x", "a", ["a"])),
    ]
    for kind, read in readers:
        try:
            assert type(read(given_as(value))) is kind
        except RequestError as error:
            assert error.parameter == "x"


def test_an_unknown_name_is_logged_without_its_value_or_refused(logged):
    given_as("private words").finish(strict=False)
    assert "'x'" in logged[0] and "private" not in logged[0]
    with pytest.raises(RequestError, match="Unknown parameters: 'x'"):
        given_as(1).finish(strict=True)


def test_a_bad_setting_stops_start_up(monkeypatch):
    monkeypatch.setenv("DTYPE", "fp8")
    with pytest.raises(StartupError, match="DTYPE must be one of auto, float32"):
        Settings.from_env()
