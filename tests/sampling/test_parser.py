"""Thinking, tool calls and schemas, with the model's tokens dictated where a test needs that."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inlaid import Engine, InlaidError
from inlaid.models.call_formats import KNOWN
from inlaid.prompt import read_tools
from inlaid.prompt.call_format import choose_format
from inlaid.sampling.parser import AnswerParser
from inlaid.tasks.chat import prepare_chat
from tests import tiny
from tests.driving import dictated

UNIT = {"$defs": {"u": {"enum": ["c", "f"]}}, "properties": {"unit": {"$ref": "#/$defs/u"}}}
UNIT |= {"type": "object", "required": ["unit"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "oven", "parameters": UNIT}}]
HERMES, GRANITE, LLAMA = (
    f"{{# tools {mark} #}}{{{{ tools | tojson }}}}" + tiny.STRING_TEMPLATE
    for mark in ("<tool_call> <think>", "<|tool_call|>", "ipython")
)
CALL = '{"name": "oven", "arguments": {"unit": "</tool_call>"}}'
TYPED = {"type": "function", "name": "oven", "parameters": {"unit": "</tool_call>"}}


@pytest.mark.parametrize(
    ("template", "written", "reasoning", "text", "calls"),
    [
        (HERMES, "<think>\nHm.</think>\n\nYes <think>", "Hm.", "Yes <think>", 0),
        (HERMES, "<think>cut <tool_call> </thi", "cut <tool_call> </thi", "", 0),
        (HERMES, f"Wait.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", "", "Wait.", 2),
        (HERMES, '<tool_call>{"name": "sink"}</tool_call>', "", None, 0),
        (HERMES, '<tool_call>{"name": "oven", "argu', "", None, 0),
        (HERMES, '<tool_call>{"name": "oven", "arguments": {"heat": NaN}}', "", None, 0),
        (HERMES, '<tool_call>{"name": "oven", "arguments": {"heat": 1e999}}', "", None, 0),
        (GRANITE, f"<|tool_call|>[{CALL}, {CALL}]", "", "", 2),
        (GRANITE, f"<tool_call>[{CALL}]", "", "", 1),
        (LLAMA, CALL.replace("arguments", "parameters"), "", "", 1),
        (LLAMA, json.dumps(TYPED), "", "", 1),
        (LLAMA, json.dumps(TYPED, indent=4), "", "", 1),
        (LLAMA, "<|python_tag|>" + json.dumps(TYPED, indent=3, sort_keys=True), "", "", 1),
        (LLAMA, '{"type": "function", "of": "x"}', "", None, 0),
        (LLAMA, 'Say {"name": "Ann"} then', "", None, 0),
    ],
)
@given(size=st.integers(1, 40))
def test_an_answer_is_sorted_however_it_is_cut(template, written, reasoning, text, calls, size):
    parser = AnswerParser(choose_format(template, KNOWN), read_tools(TOOLS, None), thinking=False)
    said = [parser.add(written[i : i + size]) for i in range(0, len(written), size)]
    said.append(parser.add("", last=True))
    assert "".join(s.reasoning for s in said) == reasoning
    assert "".join(s.text for s in said) == (written if text is None else text)
    functions = [call["function"] for s in said for call in s.tool_calls]
    assert functions == [{"name": "oven", "arguments": '{"unit": "</tool_call>"}'}] * calls


def test_half_of_a_character_stays_escaped_in_a_calls_arguments():
    parser = AnswerParser(choose_format(HERMES, KNOWN), read_tools(TOOLS, None), thinking=False)
    said = parser.add(r'<tool_call>{"name": "oven", "arguments": {"é": "\ud83d"}}', last=True)
    assert said.tool_calls[0]["function"]["arguments"] == r'{"é": "\ud83d"}'


@pytest.fixture
def open_with(llama_copy):
    def open_engine(template):
        special = [*tiny.SPECIAL, "<|tool_call|>", "<think>", "</think>"]
        special += ["<|python_tag|>", "<|eom_id|>"]
        tiny.tokenizer(special, template).save_pretrained(llama_copy)
        return Engine(llama_copy, device="cpu")

    return open_engine


@pytest.mark.parametrize("template", [HERMES, GRANITE, LLAMA, tiny.STRING_TEMPLATE])
def test_a_required_call_is_made_in_the_models_own_format(open_with, template):
    with open_with(template) as engine:
        unthinking = {engine._service.tokenizer.id_of("<think>"): -100}
        sampling = {"temperature": 1, "seed": 1, "logit_bias": unthinking}
        reply = engine.chat("hi", tools=TOOLS, tool_choice="required", **sampling)
        history = [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "tool_calls": reply.tool_calls},
            {"role": "tool", "content": "hot"},
        ]
        job = prepare_chat(engine._service, history, read_tools(TOOLS, None), None, {})
        prompt = job.tokenizer.decode(job.prompt.token_ids, keep_controls=True)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert json.loads(call["function"]["arguments"])["unit"] in "cf"
    assert prompt.count('"name": "oven"') == 2  # As a tool, and as a call.
    assert call["function"]["arguments"] in prompt


def test_markers_that_are_control_tokens_are_seen(open_with):
    with open_with(GRANITE + "{# <think> #}") as engine:
        reply = dictated(engine, f"<think>Hm</think><|tool_call|>[{CALL}]", read_tools(TOOLS, None))
    assert (reply.reasoning, reply.text, len(reply.tool_calls)) == ("Hm", "", 1)


@pytest.mark.parametrize(("prompted", "own"), [("<think>\n", ""), ("{# <think> #}", "<think>")])
def test_a_schema_binds_only_once_thinking_is_over(open_with, prompted, own):
    with open_with(tiny.STRING_TEMPLATE + prompted) as engine:
        written = own + "Let me see.</think>\n\nNonsense"
        reply = dictated(engine, written, read_tools(None, None), schema=UNIT)
    assert reply.reasoning == "Let me see."
    assert json.loads(reply.text)["unit"] in "cf"


def test_an_answer_cannot_end_while_thinking_owes_a_call(open_with):
    with open_with(HERMES) as engine:
        reply = dictated(engine, "<think>Hm<|im_end|></think>", read_tools(TOOLS, "required"))
    assert len(reply.tool_calls) == 1


def test_a_strict_tool_binds_a_call_that_the_model_begins(open_with):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with open_with(HERMES) as engine:
        reply = dictated(engine, "Free text. <tool_call>rubbish", read_tools(strict, None))
    assert (reply.text, reply.finish_reason) == ("Free text. ", "tool_calls")
    assert json.loads(reply.tool_calls[0]["function"]["arguments"])["unit"] in "cf"


@pytest.mark.parametrize(("strict", "unit"), [(False, "k"), (True, "c")])
def test_metas_own_form_of_a_call_is_recognised(open_with, strict, unit):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": strict}}]
    call = '{\n    "type": "function",\n    "name": "oven", "parameters": {"unit": "k"}}'
    with open_with(LLAMA) as engine:
        reply = dictated(engine, f"<|python_tag|>{call}<|eom_id|>more", read_tools(tools, None))
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert json.loads(reply.tool_calls[0]["function"]["arguments"]) == {"unit": unit}


def test_calls_can_be_limited_to_one_or_none(open_with):
    twice = f"<tool_call>{CALL}</tool_call>" * 2
    with open_with(HERMES) as engine:
        assert len(dictated(engine, twice, read_tools(TOOLS, None, single=True)).tool_calls) == 1
        assert dictated(engine, twice, read_tools(TOOLS, "none")).text == twice


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_holds_under_sampling(engine, seed):
    schema = {
        "type": "array",
        "items": {"type": "integer", "minimum": 3, "maximum": 40},
        "minItems": 2,
        "maxItems": 5,
    }
    reply = engine.chat("hi", schema=schema, temperature=2, seed=seed)
    numbers = json.loads(reply.text)
    assert reply.finish_reason == "stop"
    assert 2 <= len(numbers) <= 5
    assert all(3 <= number <= 40 for number in numbers)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"schema": "json"}, "schema must be"),
        ({"schema": {"const": {1}}}, "not JSON"),
        ({"schema": {"minimum": 2, "maximum": 1, "type": "number"}}, "cannot be enforced"),
        ({"tools": [{"name": "oven"}]}, "each of tools"),
        ({"tools": TOOLS * 2}, "its own name"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "sink"}}}, "tool_choice"),
    ],
)
def test_bad_schemas_and_tools_are_explained(engine, arguments, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.chat("hi", **arguments)
