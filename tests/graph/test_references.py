import pytest

from fanflow.errors import InvalidValue
from fanflow.graph.references import gathered, literal, nodes_in, output_of, part_of, resolve, split_items


def test_whole_outputs_and_literals_are_joined_as_they_are():
    reference = gathered([output_of("a"), literal("1.10"), gathered([output_of("b")]), gathered([])])
    assert resolve(reference, {"a": '{"x": NaN}', "b": "2"}) == '[{"x": NaN},1.10,[2],[]]'
    assert list(nodes_in(reference)) == ["a", "b"]


def test_a_path_follows_keys_and_indexes():
    reference = part_of(output_of("a"), ("rows", "1", "7"))
    assert resolve(reference, {"a": '{"rows":[0,{"7":[NaN,"\\u0000"]}]}'}) == '[NaN,"\\u0000"]'


@pytest.mark.parametrize("output", ["null", "{}", '{"rows":[]}', '{"rows":"text"}', "[1]"])
def test_a_missing_path_names_the_node_and_the_path(output):
    with pytest.raises(InvalidValue, match=r"'a' has no field 'rows\.0'"):
        resolve(part_of(output_of("a"), ("rows", "0")), {"a": output})


@pytest.mark.parametrize(
    "items",
    [
        [],
        ["1", str(10**40), "-3"],
        ["1", "true", "null"],
        ["0.1", "1.0", "-0.0", "5e-324", "NaN", "Infinity", "-Infinity", '"NaN"', str(10**40)],
        ['"a,b]"', '"\\u0000é"', '{"a":[1,{"b":NaN}]}', "[]"],
    ],
)
def test_items_are_split_exactly(items):
    assert split_items(f"[{','.join(items)}]") == items


def test_null_is_an_empty_list():
    assert split_items("null") == []


@pytest.mark.parametrize("text", ['"abc"', "{}", "3", "[1,"])
def test_what_is_no_list_cannot_be_split(text):
    with pytest.raises(InvalidValue):
        split_items(text)
