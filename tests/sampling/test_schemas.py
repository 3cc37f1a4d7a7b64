"""Schemas as pydantic and zod write them, and schemas that would harm the process."""

import datetime
import enum
import ipaddress
import json
import pathlib
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import pydantic
import pytest

from inlaid import Engine, InlaidError
from inlaid.prompt import Tools, read_tools
from tests.driving import dictated

DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
COLOURS = {"type": "array", "items": {"enum": ["red", "rose", "blue"]}, "uniqueItems": True}


@pytest.fixture(scope="module")
def engine(llama):
    with Engine(llama.folder, device="cpu", threads=1) as engine:
        yield engine


def written(engine, text, schema):
    return dictated(engine, text, Tools(), schema=schema, max_tokens=200)


def text_of(pattern):
    return {"type": "string", "pattern": pattern}


def strict(parameters):
    function = {"name": "f", "parameters": parameters, "strict": True}
    return [{"type": "function", "function": function}]


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 12


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


# A type, a value of it, and one that the type refuses.
TYPES = [
    (set[Size], [12, 1], [3]),
    (frozenset[str], ["a", "b"], [1]),
    (dict[Literal["a", "b"], int], {"a": 1, "b": 2}, {"c": 1}),
    (dict[Size, bool], {"12": True}, {"3": True}),
    (dict[uuid.UUID, int], {str(uuid.UUID(int=7)): 1}, {"seven": 1}),
    (dict[pydantic.constr(min_length=2, max_length=3), int], {"ab": 1}, {"a": 1}),
    (dict[pydantic.constr(pattern="^a+$"), int], {"aa": 1}, {"b": 1}),
    (pathlib.Path, "a/b.txt", 7),
    (pydantic.SecretStr, "hush", 7),
    (bytes, "raw", 7),
    (pydantic.Base64Bytes, "aGk=", "aGk"),
    (pydantic.UUID4, str(uuid.UUID(int=7, version=4)), str(uuid.UUID(int=7, version=1))),
    (pydantic.IPvAnyAddress, "2001:db8::1", "1.2.3.256"),
    (ipaddress.IPv4Network, "10.64.0.0/10", "10.1.2.3/8"),
    (pydantic.HttpUrl, "https://example.com/a?b", "ftp://example.com"),
    (datetime.date, "2024-02-29", "2023-02-29"),
    (Fraction, "1/3", "third"),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {}),
]
# pydantic's own schema allows what these refuse, so the engine must be given the class.
CLASS_ONLY = [
    (Decimal, "16.75", "lots"),
    (pydantic.condecimal(max_digits=4, decimal_places=2), "16.75", "116.755"),
    (dict[int, int], {"-3": 1}, {"three": 1}),
]


@pytest.mark.parametrize(("kind", "good", "bad"), TYPES + CLASS_ONLY)
def test_a_pydantic_type_gets_an_answer_that_it_accepts(engine, kind, good, bad):
    config = pydantic.ConfigDict(extra="forbid")
    model = pydantic.create_model("Answer", __config__=config, v=(kind, ...))
    schema = model if (kind, good, bad) in CLASS_ONLY else model.model_json_schema()
    reply = written(engine, json.dumps({"v": good}), schema)
    assert (json.loads(reply.text), reply.warnings) == ({"v": good}, [])
    model.model_validate_json(reply.text)
    with pytest.raises(pydantic.ValidationError):
        model.model_validate_json(wrong := json.dumps({"v": bad}))
    assert written(engine, wrong, schema).text != wrong


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (text_of(DECIMAL), "-16.75", "-."),
        (text_of(r"^(?=.*[A-Z])(?=.*\d).{4,}$"), "Ab1c", "abcd"),
        (text_of(r"^(?!\.)[a-z.]+$"), "a.b", ".ab"),
        (text_of("^[0-9a-z]+$") | {"format": "cuid2"}, "a1", "A1"),
        ({"type": "string", "nullable": True}, None, 1),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        (
            {"type": "object", "propertyNames": {"type": "string", "pattern": "^a"}},
            {"ab": 1},
            {"b": 1},
        ),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 2.5, -1),
        ({"oneOf": [text_of("^a"), text_of("^b")]}, "b", "c"),
    ],
)
def test_what_zod_and_others_write_is_enforced(engine, schema, good, bad):
    reply = written(engine, json.dumps(good), schema)
    assert (json.loads(reply.text), reply.warnings) == (good, [])
    assert written(engine, json.dumps(bad), schema).text != json.dumps(bad)


@pytest.mark.parametrize(
    ("schema", "wish", "items"),
    [
        (COLOURS, '["red", "red", "red", "red"]', ["blue", "red", "rose"]),
        (COLOURS | {"items": {"enum": [1, 12]}, "minItems": 2}, "[1, 1]", [1, 12]),
        (COLOURS | {"items": {"type": "boolean"}}, "[true, true, true]", [False, True]),
    ],
)
def test_a_set_of_listed_values_has_no_repeats(engine, schema, wish, items):
    schema = schema | {"minItems": len(items)}
    reply = written(engine, wish, schema)
    assert (sorted(json.loads(reply.text)), reply.warnings) == (items, [])

    parameters = {"properties": {"v": schema}, "required": ["v"], "additionalProperties": False}
    call = f'<tool_call>{{"name": "f", "arguments": {{"v": {wish}}}}}</tool_call>'
    (made,) = dictated(engine, call, read_tools(strict(parameters), None)).tool_calls
    assert sorted(json.loads(made["function"]["arguments"])["v"]) == items


def test_a_list_beside_a_set_may_repeat(engine):
    listed = {"type": "array", "items": COLOURS["items"]}
    schema = {"type": "object", "properties": {"a:[": COLOURS, "b": listed}}
    text = '{"a:[": ["red"], "b": ["red", "red"]}'
    assert written(engine, text, schema).text == text


@pytest.mark.parametrize(
    ("schema", "good", "bad", "fault"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1], "non-unique"),
        (text_of(r"^(a|b)\1$"), "aa", "ab", "does not match"),
        (text_of(r"^a(?!b)\w$"), "ac", "ab", "does not match"),
        ({"type": "integer", "not": {"const": 3}}, 4, 3, "should not be valid"),
        ({"oneOf": [text_of("a"), text_of("b")]}, "a", "ab", "valid under each"),
        ({"type": "array", "contains": {"multipleOf": 0.01}}, [0.07], [0.071], "contain"),
        ({"type": "string", "contentMediaType": "application/json"}, "[1]", "[1", "not JSON"),
    ],
)
def test_what_cannot_be_enforced_is_checked(engine, schema, good, bad, fault):
    assert written(engine, json.dumps(good), schema).warnings == []
    (line,) = written(engine, json.dumps(bad), schema).warnings
    assert line.startswith("the answer breaks its schema at $: ")
    assert fault in line


def test_a_call_is_checked_too(engine):
    tools = strict({"properties": {"v": {"type": "array", "uniqueItems": True}}})
    call = '<tool_call>{"name": "f", "arguments": {"v": [1, 1]}}</tool_call>'
    (line,) = dictated(engine, call, read_tools(tools, None)).warnings
    assert line.startswith("the call of f breaks its schema at $.v")


def test_an_unknown_format_is_announced(engine):
    (line,) = written(engine, '"x"', {"type": "string", "format": "isbn"}).warnings
    assert "'isbn' is not known" in line


def chain(length, link=lambda onward: onward, under="$defs"):
    links = {str(i): link({"$ref": f"#/{under}/{i + 1}"}) for i in range(length)}
    return {"$ref": f"#/{under}/0", under: links | {str(length): {"type": "boolean"}}}


def nested(depth):
    schema = {"type": "boolean"}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def doubling(onward):
    twice = {name: {"type": "object", **onward} for name in "ab"}
    return {"allOf": [{"type": "object"}, {"properties": twice}]}


ANCHORED = {str(i): {"$anchor": f"a{i}", "$ref": f"#a{i + 1}"} for i in range(5000)}
ANCHORED["end"] = {"$anchor": "a5000", "type": "boolean"}


@pytest.mark.parametrize(
    "schema",
    [chain(5000), chain(5000, under="definitions"), {"$ref": "#a0", "$defs": ANCHORED}],
)
def test_a_chain_of_references_is_followed(engine, schema):
    assert written(engine, "true", schema).text == "true"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(5000, lambda onward: {"allOf": [onward]}), "1,000 levels deep"),
        (chain(5000, lambda onward: {"anyOf": [onward, {"type": "null"}]}), "1,000 levels deep"),
        (chain(5000, lambda onward: {"items": onward}), "1,000 levels deep"),
        (chain(5000, lambda onward: {"properties": {"a": onward}}), "1,000 levels deep"),
        (nested(200), "nest 120 levels"),
        (nested(5000), "nest 120 levels"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}}, "leads only to itself"),
        ({"$ref": "https://example.invalid/a.json"}, "nothing is fetched"),
    ],
)
def test_a_harmful_schema_is_refused(engine, schema, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.chat("hi", schema=schema)


@pytest.mark.parametrize(
    "schema",
    [
        chain(30, doubling),
        {"type": "object", "properties": {str(i): {} for i in range(5000)}},
        {"type": "object", "patternProperties": {f"^a{i}$": {} for i in range(500)}},
    ],
)
def test_a_schema_that_takes_long_to_compile_is_refused(engine, schema, monkeypatch):
    monkeypatch.setattr("inlaid.sampling.schema.rehearsal.MAX_SECONDS", 0.3)
    with pytest.raises(InlaidError, match="too intricate"):
        engine.chat("hi", schema=schema)


def test_a_tools_parameters_are_bounded_too(engine):
    tools = strict(chain(700, lambda onward: {"properties": {"a": onward}}))
    with pytest.raises(InlaidError, match="1,000 levels deep"):
        engine._service.vocabulary.grammar(
            None, read_tools(tools, None), engine._service.template.call_format
        )


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"$ref": "#"}},
        {"$id": "urn:tree", "type": "array", "items": {"$ref": "urn:tree"}},
        {"$dynamicAnchor": "tree", "type": "array", "items": {"$dynamicRef": "#tree"}},
    ],
)
def test_a_recursive_schema_works(engine, schema):
    assert written(engine, "[[[], [[]]], []]", schema).text == "[[[], [[]]], []]"


def test_a_fixed_text_of_any_length_is_written_a_token_at_a_time(engine):
    assert engine.chat("hi", schema=text_of("^(a{9999}){9999}$"), max_tokens=3).text == '"aa'


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "not": text_of("^(a|aa)+$")},
        {"type": "string", "not": text_of("(a{9999}){9999}")},
        {"type": "string", "not": text_of("(" * 40 + "a" + ")+" * 40)},
        {"$defs": chain(60, lambda onward: {"anyOf": [onward, onward]})["$defs"]}
        | {"type": "string", "not": {"$ref": "#/$defs/0"}},
    ],
)
def test_a_check_that_would_stall_the_engine_is_given_up(engine, schema):
    (line,) = written(engine, json.dumps("a" * 60 + "b"), schema).warnings
    assert "could not be checked" in line


def test_masks_that_cost_too_much_end_the_request(engine, monkeypatch):
    monkeypatch.setattr("inlaid.sampling.grammar.MASK_SECONDS", -1.0)
    with pytest.raises(InlaidError, match="too long to enforce"):
        engine.chat("hi", schema={"type": "array", "minItems": 3})
