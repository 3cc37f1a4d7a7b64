"""Continuing a message, odd text, and loosely written tokenizer settings."""

import asyncio
import json

import numpy as np
import pytest

from inlaid import AsyncEngine, Engine, InlaidError
from inlaid.prompt import Tools, read_tools
from inlaid.sampling.detokenizer import Detokenizer
from inlaid.sampling.params import read_sampling
from inlaid.tasks.chat import prepare_chat
from inlaid.tasks.generation import Request
from tests import tiny

TRIMMING = tiny.STRING_TEMPLATE.replace("m.content", "(m.content | trim)")
THINKING = tiny.STRING_TEMPLATE + "{# <think> #}"
PAIR = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"enum": ["x"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
OPENING = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def engine(llama):
    with Engine(llama.folder, device="cpu", threads=1) as engine:
        yield engine


@pytest.fixture
def open_with(llama_copy):
    def open_engine(template):
        tiny.tokenizer([*tiny.SPECIAL, "<think>", "</think>"], template).save_pretrained(llama_copy)
        return Engine(llama_copy, device="cpu", threads=1)

    return open_engine


def begun(content, **fields):
    return [{"role": "user", "content": "hi"}, {"role": "assistant", "content": content, **fields}]


def continued(engine, messages, wish, tools=None, **sampling):
    """The prompt, and the reply of a model that wants to write `wish`."""
    job = prepare_chat(engine._service, messages, tools or Tools(), None, sampling, None, True)
    request, wishes = Request(job), iter(job.tokenizer.encode(wish))
    while True:
        logits = np.zeros(tiny.VOCAB, np.float32)
        logits[next(wishes, tiny.END)] = 9
        if reply := request.step(logits).reply:
            return job.tokenizer.decode(job.prompt.token_ids, keep_controls=True), reply


def test_every_call_continues_a_message_as_a_raw_prompt_would(llama, engine):
    expected = engine.generate(f"{OPENING}one, two,", max_tokens=5).token_ids
    options = {"continue_final_message": True, "max_tokens": 5}
    messages = begun("one, two,")

    async def awaited():
        async with AsyncEngine(llama.folder, device="cpu", threads=1) as other:
            deltas = [delta async for delta in other.stream(messages, **options)]
            return await other.chat(messages, **options), deltas[-1].reply

    replies = [engine.chat(messages, **options), [*engine.stream(messages, **options)][-1].reply]
    assert [r.token_ids for r in (*replies, *asyncio.run(awaited()))] == [expected] * 4


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        ("code:\n", "code:\n"),
        ([{"type": "text", "text": "a"}, "b "], "a\nb "),
        ("", ""),
        ("<", "<"),
    ],
)
def test_the_prompt_ends_where_the_message_does(open_with, content, ending):
    with open_with(TRIMMING) as engine:
        prompt, reply = continued(engine, begun(content), " more")
    assert (prompt, reply.text) == (OPENING + ending, " more")


@pytest.mark.parametrize("messages", [begun("<think>Let me"), begun("", reasoning="Let me")])
def test_open_thinking_goes_on(open_with, messages):
    with open_with(THINKING) as engine:
        prompt, reply = continued(engine, messages, " see</think>\n\n7", schema={"const": 7})
    assert (prompt, reply.reasoning, reply.text) == (f"{OPENING}<think>Let me", " see", "7")


@pytest.mark.parametrize(
    ("start", "rest"),
    [
        ('{"a": 1', '2, "b": "x"}'),
        ('{\n  "a":1,', ' "b": "x"}'),
        ('{"a": 1, "b": "x"}', ""),
        ("Here it is: ", '{"a": 1, "b": "x"}'),
    ],
)
def test_a_schema_binds_the_message_with_its_continuation(engine, start, rest):
    _, reply = continued(engine, begun(start), rest + " and more", schema=PAIR)
    assert (reply.text, reply.finish_reason, reply.warnings) == (rest, "stop", [])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_open_call_goes_on(engine, choice):
    tools = read_tools(
        [{"type": "function", "function": {"name": "f", "parameters": PAIR}}], choice
    )
    messages = begun('<tool_call>{"name": "f", "arguments": {"a": 1')
    _, reply = continued(engine, messages, ', "b": "x"}}</tool_call>', tools)
    assert json.loads(reply.tool_calls[0]["function"]["arguments"]) == {"a": 1, "b": "x"}


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ("hi", {}, "a last message from the assistant"),
        (begun("a", tool_calls=[{"function": {"name": "f"}}]), {}, "without tool calls"),
        (begun("a"), {"template_options": {"add_generation_prompt": True}}, "cannot both"),
        (begun('{"c"'), {"schema": PAIR}, "already breaks the schema"),
    ],
)
def test_what_cannot_be_continued_is_explained(engine, messages, options, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.chat(messages, continue_final_message=True, **options)


def test_a_continuation_keeps_its_first_space():
    def decode(token_ids):  # As SentencePiece, which drops the space that a text begins with.
        return "".join([" four", " five"][i] for i in token_ids).removeprefix(" ")

    assert Detokenizer(decode, before=[0]).add(1) == " five"


def tool(description):
    return [{"type": "function", "function": {"name": "f", "description": description}}]


@pytest.mark.parametrize(
    "ask",
    [
        lambda engine, text: engine.chat(text, max_tokens=3),
        lambda engine, text: engine.generate(text, max_tokens=3),
        lambda engine, text: engine.chat("hi", tools=tool(text), max_tokens=3),
        lambda engine, text: engine.chat("hi", schema={"const": text}),
    ],
)
def test_half_a_character_is_replaced_and_announced(engine, ask):
    reply, clean = ask(engine, "cut \ud83d"), ask(engine, "cut \ufffd")
    assert (reply.token_ids, reply.prompt_tokens) == (clean.token_ids, clean.prompt_tokens)
    assert (["U+FFFD" in line for line in reply.warnings], clean.warnings) == ([True], [])


def test_characters_without_a_token_are_announced(llama_copy):
    saved = json.loads((llama_copy / "tokenizer.json").read_text())
    saved["model"]["vocab"]["unused"] = saved["model"]["vocab"].pop("Ą")  # U+0004, as in SmolLM2.
    (llama_copy / "tokenizer.json").write_text(json.dumps(saved))
    with Engine(llama_copy, device="cpu", threads=1) as engine:
        for call in (engine.chat, engine.generate):
            (line,) = call("a\x00b\x04c\ufdd0d\ufdd1e\uffff", max_tokens=1).warnings
            assert "holds U+0004, U+FDD0, which" in line


def test_deep_options_and_tools_are_refused(engine):
    deep = []
    for _ in range(5000):
        deep = [deep]
    itself = {}
    itself["again"] = itself
    for options in (
        {"template_options": {"a": deep}},
        {"template_options": itself},
        {"tools": tool(deep)},
    ):
        with pytest.raises(InlaidError, match="levels at most"):
            engine.chat("hi", **options)


def test_embeds_may_be_a_batch_of_one(engine):
    rows = np.random.default_rng(0).normal(size=(5, tiny.TEXT["hidden_size"]))
    replies = [engine.generate(embeds=given, max_tokens=3) for given in (rows, rows[None])]
    assert replies[0].token_ids == replies[1].token_ids
    with pytest.raises(InlaidError, match="has the shape"):
        engine.generate(embeds=np.stack([rows, rows]))


@pytest.mark.parametrize(
    ("token", "older", "text"),
    [
        ({}, None, ""),
        ({"content": None}, None, ""),
        (tiny.START, None, "<|im_start|>"),
        ({}, {"content": "<|im_start|>"}, "<|im_start|>"),
    ],
)
def test_a_loosely_named_token_is_understood(llama_copy, token, older, text):
    tiny.write_json(llama_copy / "tokenizer_config.json", bos_token=token)
    tiny.write_json(llama_copy / "special_tokens_map.json", bos_token=older)
    (llama_copy / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    with Engine(llama_copy, device="cpu", threads=1) as engine:
        job = prepare_chat(engine._service, "hi", Tools(), None, {})
    assert job.tokenizer.decode(job.prompt.token_ids, keep_controls=True) == f"{text}hi"


@pytest.mark.parametrize("given", [str(tiny.END), [float(tiny.END), None], "<|im_end|>", {}])
def test_a_loosely_written_end_token_ends_the_answer(llama_copy, given):
    tiny.write_json(llama_copy / "generation_config.json", eos_token_id=given)
    with Engine(llama_copy, device="cpu", threads=1) as engine:
        assert engine.chat("hi", logit_bias={tiny.END: 100}, max_tokens=2).token_ids == [tiny.END]


@pytest.mark.parametrize(
    ("file", "setting", "cause"),
    [
        ("generation_config.json", {"eos_token_id": "the end"}, "eos_token_id must be"),
        ("tokenizer_config.json", {"chat_template": 7}, "chat_template must be text"),
        ("tokenizer_config.json", {"chat_template": ["a"]}, "chat_template must be text"),
    ],
)
def test_a_setting_without_a_meaning_is_named(llama_copy, file, setting, cause):
    (llama_copy / "chat_template.jinja").unlink()
    tiny.write_json(llama_copy / file, **setting)
    with pytest.raises(InlaidError, match=cause):
        Engine(llama_copy, device="cpu", threads=1)


def test_a_loosely_written_generation_config_is_understood_or_blamed():
    quoted = [read_sampling({}, {"do_sample": word}, 9).temperature for word in ("false", "true")]
    assert quoted == [0, 1]
    with pytest.raises(InlaidError, match=r"top_p must be .* generation_config"):
        read_sampling({}, {"top_p": 7}, 9)
