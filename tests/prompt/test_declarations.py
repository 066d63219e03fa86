import json

import pytest

from kimi_triton.prompt.declarations import declare_functions

STRING = {"type": "string"}


def declare(parameters):
    """The declaration without its frame."""
    text = declare_functions([{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    return text and text.removeprefix("# Tools\n\n## functions\nnamespace functions {\n").removesuffix(
        "\n}\n"
    )


def field(schema):
    text = declare({"properties": {"x": schema}, "required": ["x"]})
    return text and text.removeprefix("type f = (_: {\n").removesuffix("\n}) => any;")


def test_the_verifiers_schemas(shared_data):
    rows = map(json.loads, (shared_data / "schemas/tool_schemas.jsonl").read_bytes().splitlines())
    known = [row for row in rows if "tools_ts_str" in row]
    assert len(known) == 102
    for row in known:
        assert declare_functions([row["tool"]]) == row["tools_ts_str"], row["id"]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (True, "  x: any"),
        (False, "  x: null"),
        ({"type": "array", "items": False}, "  x: Array<any>"),
        ({"type": ["string"], "maxLength": 3}, "  x: string"),
        ({"type": "string", "enum": ['a"b'], "maxLength": 3}, '  x: "a"b"'),
        ({"type": ["null", "integer"], "enum": [1, None]}, "  x: 1 | None"),
        ({"anyOf": [{"type": "integer", "description": "lost"}], "enum": [1]}, "  x: number"),
        (
            {"type": "number", "minimum": 1e-7, "default": 0},
            "  // minimum: 1e-07\n  // Default: 0\n  x: number",
        ),
        ({"type": "array", "default": [True, None]}, "  // Default: [true, null]\n  x: Array<any>"),
        ({"type": "string", "description": "a\n"}, "  // a\n\n  x: string"),
        (
            {"type": "array", "items": {"type": "object", "description": "d", "properties": {"k": STRING}}},
            "  x: Array<\n    // d\n    {\n      k?: string\n    }\n  >",
        ),
    ],
)
def test_fields(schema, expected):
    assert field(schema) == expected


@pytest.mark.parametrize(
    "schema",
    [
        {"description": "nothing else"},
        {"const": 1},
        {"allOf": [STRING]},
        {"$ref": "#/definitions/A"},
        {"$ref": "#/$defs/Missing"},
        {"type": "string", "enum": [1]},
        {"type": ["string", "integer"], "enum": [1]},
        {"type": ["text"]},
        {"type": "array", "items": [STRING]},
        {"type": "object", "properties": None},
        {"type": "string", "description": 3},
        "string",
    ],
)
def test_schemas_with_no_typescript_form(schema):
    assert field(schema) is None


def test_a_definition_that_cites_the_root_does_not_make_it_an_interface():
    schema = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"$ref": "#"}}}
    assert declare(schema) == "interface A parameters\ntype f = (_: {\n  a?: A\n}) => any;"


def test_a_nested_definition_is_known_only_to_later_fields():
    holder, user = {"type": "object", "$defs": {"A": STRING}}, {"$ref": "#/$defs/A"}
    assert declare({"properties": {"b": user, "a": holder}}).startswith("interface A string\n")
    assert declare({"properties": {"b": holder, "a": user}}) is None


def test_entries_that_are_not_functions_are_skipped():
    function = {"type": "function", "function": {"name": "f"}}
    assert declare_functions([{"type": "plugin"}, function]) == declare_functions([function])
    assert declare_functions([{"type": "plugin"}]) is None
