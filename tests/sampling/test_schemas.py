"""Schemas as pydantic and zod write them, and schemas that would harm the process."""

import asyncio
import datetime
import enum
import ipaddress
import json
import pathlib
import threading
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import pydantic
import pytest

from inlaid import AsyncEngine, Engine, InlaidError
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
    (pydantic.ByteSize, "1.5 MiB", "3 parsecs"),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {}),
]
# pydantic's own schema allows what these refuse, so the engine must be given the class.
CLASS_ONLY = [
    (Decimal, "16.75", "lots"),
    (pydantic.condecimal(max_digits=4, decimal_places=2), "16.75", "116.755"),
    (dict[int, int], {"-3": 1}, {"three": 1}),
    (pydantic.NaiveDatetime, "2024-02-29T12:00:00", "2024-02-29T12:00:00Z"),
    (pydantic.PostgresDsn, "postgres://db/shop", "mysql://db/shop"),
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
        (text_of("^a") | {"format": "base64"}, "aGk=", "a!"),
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


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"format": "isbn"}, "format 'isbn' is not known"),
        ({"contentEncoding": "base32"}, "contentEncoding 'base32' is not known"),
        ({"contentMediaType": "image/png"}, "contentMediaType 'image/png' is not known"),
        ({"format": "uuid4", "allOf": [{"minLength": 1}]}, "format 'uuid4' is too much"),
    ],
)
def test_what_is_neither_enforced_nor_checked_is_announced(engine, rules, cause):
    (line,) = written(engine, '"x"', {"type": "string", **rules}).warnings
    assert cause in line


ZOD_JWT = r"^[A-Za-z0-9-_]+\.[A-Za-z0-9-_]+\.[A-Za-z0-9-_]*$"
NOON = "2024-02-29T12:00:00"


@pytest.mark.parametrize(
    ("schema", "safe", "doubtful"),
    [
        ({"format": "base64"}, "aGk=", "/w=="),
        ({"format": "email"}, "a" * 64 + "@b.org", "a" * 65 + "@b.org"),
        ({"format": "email"}, "a@b.org", "a@b.local"),
        ({"format": "duration"}, "P999999Y", "P9999999Y"),
        ({"format": "date-time"}, NOON + "Z", NOON + "+02:00"),
        ({"format": "uri"}, "https://example.com:8/a", "ftp://example.com"),
        ({"format": "uri"}, "http://example.com", "http://example.com:99999"),
        ({"pattern": ZOD_JWT}, "eyJhbGciOiJub25lIn0.e30.", "e30.e30."),
        ({"type": "integer", "format": "int32"}, 2**31 - 1, 2**31),
        ({"anyOf": [{"format": "time"}, {"format": "date"}]}, "2024-02-29", "12:00:00Z"),
        ({"anyOf": [{"format": "uri"}, text_of("^ftp")]}, "ftp://example.com", "urn:a"),
    ],
)
def test_a_value_that_some_types_of_its_format_refuse_is_announced(engine, schema, safe, doubtful):
    schema = {"type": "string"} | schema
    reply = written(engine, json.dumps(safe), schema)
    assert (json.loads(reply.text), reply.warnings) == (safe, [])
    reply = written(engine, json.dumps(doubtful), schema)
    (line,) = reply.warnings
    assert json.loads(reply.text) == doubtful
    assert "your own type may refuse it" in line


def test_zods_limits_are_not_held_against_pydantics_schema(engine):
    schema = pydantic.create_model("Answer", v=(datetime.datetime, ...)).model_json_schema()
    assert written(engine, json.dumps({"v": NOON + "+02:00"}), schema).warnings == []


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pydantic.Base64Str, "aGk=", "/w=="),
        (datetime.timedelta, "P1000000D", "P9999999Y"),
        (pydantic.PastDate, "2001-01-01", "9001-01-01"),
        (Annotated[int, pydantic.AfterValidator(lambda number: 1 // number)], 1, 0),
    ],
)
def test_a_class_validates_its_answer(engine, kind, good, bad):
    model = pydantic.create_model("Answer", v=(kind, ...))
    assert written(engine, json.dumps({"v": good}), model).warnings == []
    (line,) = written(engine, json.dumps({"v": bad}), model).warnings
    assert line.startswith("the answer is refused by its class: ")


def test_validators_run_beside_the_engine_in_every_kind_of_call(engine, llama):
    threads = []

    def refuse(_):
        threads.append(threading.current_thread())
        engine.generate("hi", max_tokens=1)  # On the engine's thread, this would never return.
        raise ValueError("never")

    field = Annotated[Literal[1], pydantic.AfterValidator(refuse)]
    config = pydantic.ConfigDict(extra="forbid")
    model = pydantic.create_model("Answer", __config__=config, v=(field, ...))

    async def awaited():
        async with AsyncEngine(llama.folder, device="cpu", threads=1) as other:
            deltas = [delta async for delta in other.stream("hi", schema=model)]
            return deltas[-1].reply, await other.chat("hi", schema=model)

    begun = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": '{"v":'}]
    replies = [
        engine.chat("hi", schema=model),
        engine.chat(begun, schema=model, continue_final_message=True),
        [*engine.stream("hi", schema=model)][-1].reply,
        *asyncio.run(awaited()),
    ]
    assert all("never" in line for (line,) in (reply.warnings for reply in replies))
    assert [thread is threading.current_thread() for thread in threads] == [True] * 3 + [False] * 2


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
