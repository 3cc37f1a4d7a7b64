"""The two forms of tool calls that are not JSON."""

import json
import shutil

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inlaid import Engine, InlaidError
from inlaid.models.call_formats import PARAMETER_TAGS
from inlaid.models.gemma4.calls import GEMMA
from inlaid.prompt import read_tools
from inlaid.tasks.chat import prepare_chat
from tests import tiny
from tests.driving import dictated
from tests.families import gemma4

SHORT = {"type": "string", "maxLength": 6}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": SHORT,
        "unit": {"enum": ["c", "f", 3]},
        "count": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "stops"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"name": SHORT, "far": {"type": "boolean"}},
            "required": ["name"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [{"type": "function", "function": {"name": "plan", "parameters": SCHEMA}}]
ARGUMENTS = {"code": "007", "count": None, "stops": [{"far": True, "name": "a,b:"}], "unit": 3}
WRITTEN = {
    "tags": "<tool_call>\n<function=plan>\n<parameter=code>\n007\n</parameter>\n<parameter=unit>\n3"
    "\n</parameter>\n<parameter=count>\nNone\n</parameter>\n<parameter=stops>\n"
    '[{"name": "a,b:", "far": true}]\n</parameter>\n</function>\n</tool_call>',
    "gemma": '<|tool_call>call:plan{code:<|"|>007<|"|>,count:None,'
    'stops:[{far:true,name:<|"|>a,b:<|"|>}],unit:3}<tool_call|>',
}
THOUGHT = {"tags": "<think>\nHm.</think>\n\n", "gemma": "<|channel>thought\nHm.<channel|>"}


@pytest.fixture(scope="module", params=WRITTEN)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def engine(kind, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(kind)
    if kind == "gemma":
        gemma4.write(folder)
    else:
        shutil.copytree(llama.folder, folder, dirs_exist_ok=True)
        tiny.write_json(folder / "config.json", max_position_embeddings=4096)
        marks = "{# <think> <tool_call> <function= <parameter= #}"
        special = [*tiny.SPECIAL, "<tool_call>", "</tool_call>", "<think>", "</think>"]
        tiny.tokenizer(special, tiny.STRING_TEMPLATE + marks).save_pretrained(folder)
    with Engine(folder, device="cpu") as engine:
        yield engine


def arguments_of(reply):
    return [json.loads(call["function"]["arguments"]) for call in reply.tool_calls]


def test_thinking_and_two_calls_are_told_apart(engine, kind):
    reply = dictated(engine, THOUGHT[kind] + 2 * WRITTEN[kind], read_tools(TOOLS, None))
    assert (reply.reasoning, reply.text, arguments_of(reply)) == ("Hm.", "", [ARGUMENTS] * 2)


def test_a_broken_character_stays_before_the_marker_that_follows_it(engine, kind):
    written = THOUGHT[kind].replace("Hm.", "Hm\ufffd") + WRITTEN[kind].replace("007", "0\ufffd")
    reply = dictated(engine, written, read_tools(TOOLS, None))
    assert (reply.reasoning, reply.text) == ("Hm\ufffd", "")
    assert arguments_of(reply) == [ARGUMENTS | {"code": "0\ufffd"}]


def test_a_call_that_is_cut_off_comes_back_as_text(engine, kind):
    reply = dictated(engine, WRITTEN[kind][:60], read_tools(TOOLS, None))
    assert reply.tool_calls == []
    assert "plan" in reply.text


@pytest.mark.parametrize("seed", range(6))
def test_a_required_call_is_in_the_models_own_form_and_fits_its_schema(engine, kind, seed):
    reply = engine.chat("hi", tools=TOOLS, tool_choice="required", temperature=2, seed=seed)
    (arguments,) = arguments_of(reply)
    jsonschema.validate(arguments, SCHEMA)
    written = engine._service.tokenizer.decode(reply.token_ids, keep_controls=True)
    assert {"tags": "<parameter=code>\n", "gemma": '{code:<|"|>'}[kind] in written


def test_a_strict_tool_binds_a_call_that_the_model_begins(engine, kind):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    wrong = WRITTEN[kind].replace("007", "far too long")
    (arguments,) = arguments_of(dictated(engine, wrong, read_tools(strict, None, single=True)))
    jsonschema.validate(arguments, SCHEMA)


def test_what_the_grammar_cannot_enforce_is_warned_of(engine):
    parameters = {"properties": {"code": SHORT | {"pattern": "^[0-9]{5}$"}}, "required": ["code"]}
    tools = [{"type": "function", "function": {"name": "plan", "parameters": parameters}}]
    reply = engine.chat("hi", tools=tools, tool_choice="required")
    assert "the call of plan" in reply.warnings[0]


@pytest.mark.parametrize(
    "field", [{"type": "str"}, {"type": "array", "minItems": 3, "maxItems": 2}]
)
def test_parameters_that_cannot_be_enforced_are_refused(engine, field):
    parameters = {"properties": {"code": field}, "required": ["code"]}
    tools = [{"type": "function", "function": {"name": "plan", "parameters": parameters}}]
    with pytest.raises(InlaidError, match="cannot be enforced"):
        engine.chat("hi", tools=tools, tool_choice="required")


KEYS = st.from_regex(r"[a-z_][\w-]{0,5}", fullmatch=True)
TEXTS = st.text(max_size=8) | st.sampled_from(["12", "None", "true", "</parameter> x", "\n{a:1}\n"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("form", [PARAMETER_TAGS, GEMMA])
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=4))
def test_what_is_spelled_is_parsed_back(form, arguments):
    texts = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    assert form.parse(form.spell("f", arguments), {"f": {"properties": texts}}) == [
        ("f", arguments)
    ]


def test_gemmas_text_comes_before_its_call_whatever_the_template_does(tmp_path):
    gemma4.write(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{# tools #}{% for m in messages %}{% for c in m.tool_calls or [] %}<|tool_call>"
        "{{ c.function.name }}{{ c.function.arguments }}{% endfor %}{{ m.content }};{% endfor %}"
    )
    call = {"id": "a", "function": {"name": "plan", "arguments": {}}}
    said = {"role": "assistant", "content": "Wait", "tool_calls": [call]}
    messages = [{"role": "user", "content": "Go"}, said, {"role": "tool", "content": "Done"}]
    with Engine(tmp_path, device="cpu") as engine:
        prompt = prepare_chat(engine._service, messages, read_tools(None, None), None, {}).prompt
        text = engine._service.tokenizer.decode(prompt.token_ids, keep_controls=True)
    assert text == "Go;Wait;<|tool_call>plan{};Done;"
