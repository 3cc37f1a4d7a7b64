import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from inlaid import Image
from tests import tiny
from tests.server.running import asking, data_url, encoded, part

PICTURE = encoded(tiny.picture(130, 70))
QUESTION = asking(part("image", data_url(PICTURE)), "What is it?", max_tokens=24)
GO_ON = {"extra_body": {"ignore_eos": True}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "properties": {"unit": {"enum": ["c", "f"]}},
                "required": ["unit"],
                "additionalProperties": False,
            },
        },
    }
    for name in ("weather", "oven")
]


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    sure: bool


def test_chat_gives_the_librarys_answer_and_counts_cached_tokens(client, model, engine):
    expected = engine.chat([Image(PICTURE), "What is it?"], max_tokens=24, ignore_eos=True)
    client.chat.completions.create(model=model, **QUESTION)
    reply = client.chat.completions.create(model=model, **QUESTION, **GO_ON)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 24)
    assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 32 * 32


@pytest.mark.parametrize("content", ["aaaaaaaaxyz", [{"type": "text", "text": "aaaaaaaaxyz"}]])
def test_usage_counts_what_was_taken_of_a_prediction(client, model, content):
    only_a = {str(tiny.tokenizer().convert_tokens_to_ids("a")): 100}
    asked = asking("Hi", max_tokens=8, logit_bias=only_a)
    prediction = {"type": "content", "content": content}
    reply = client.chat.completions.create(model=model, prediction=prediction, **asked)
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == "a" * 8
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (8, 3)


def test_several_streamed_choices_join_to_the_whole_ones(client, model):
    options = QUESTION | GO_ON | {"model": model, "n": 3, "temperature": 1, "seed": 7}
    whole = [choice.message.content for choice in client.chat.completions.create(**options).choices]
    with client.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as stream:
        list(stream)
        joined = stream.current_completion_snapshot
    assert [choice.message.content for choice in joined.choices] == whole
    assert len(set(whole)) == 3
    assert joined.usage.completion_tokens == 72


def test_logprobs_spell_out_the_answers_bytes(client, model, engine):
    bias = {tiny.START + offset: -100 for offset in range(tiny.VOCAB - tiny.START)}
    options = {"max_tokens": 12, "temperature": 1, "seed": 1, "top_logprobs": 2, "logit_bias": bias}
    expected = engine.chat("hi", **options)
    request = asking("hi", model=model, logprobs=True, **options)
    (choice,) = client.chat.completions.create(**request).choices
    tokens = choice.logprobs.content
    assert bytes(b for t in tokens for b in t.bytes).decode(errors="replace") == expected.text
    for token, token_id, step in zip(tokens, expected.token_ids, expected.logprobs, strict=True):
        assert token.logprob == step[token_id]
        assert [top.logprob for top in token.top_logprobs] == sorted(step.values())[:-3:-1]
    _, *chunks = client.chat.completions.create(**request, stream=True)
    assert [t for chunk in chunks for t in chunk.choices[0].logprobs.content] == tokens


@pytest.mark.parametrize(("max_tokens", "text"), [(20, '"😀"'), (3, '"\ufffd')])
def test_a_character_of_several_tokens_is_streamed_whole(client, model, max_tokens, text):
    wanted = {"type": "json_schema", "json_schema": {"name": "face", "schema": {"const": "😀"}}}
    request = asking("hi", model=model, max_tokens=max_tokens, response_format=wanted)
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert client.chat.completions.create(**request).choices[0].message.content == text


def test_stop_and_max_completion_tokens(client, model):
    request = asking("hi", model=model, max_completion_tokens=9, logit_bias={"64": 100})
    assert client.chat.completions.create(**request).choices[0].message.content == "a" * 9
    (choice,) = client.chat.completions.create(**request, stop="aaa").choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_structured_output(client, model):
    request = asking("hi", model=model, max_tokens=200, temperature=1, seed=0)
    message = client.chat.completions.parse(**request, response_format=Verdict).choices[0].message
    assert isinstance(message.parsed, Verdict)
    closing = {str(tiny.tokenizer().convert_tokens_to_ids("}")): 100}
    reply = client.chat.completions.create(
        **request, response_format={"type": "json_object"}, logit_bias=closing
    )
    assert reply.choices[0].message.content == "{}"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "oven"}}])
def test_a_forced_call_and_a_picture_in_its_result(client, model, choice):
    request = asking("hi", model=model, max_tokens=200, tools=TOOLS, tool_choice=choice)
    (first,) = client.chat.completions.create(**request).choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert call.function.name in (("weather", "oven") if choice == "required" else ("oven",))
    assert json.loads(call.function.arguments)["unit"] in "cf"
    with client.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.message.tool_calls[0].function.arguments == call.function.arguments

    def prompt_tokens(message, *content):
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": [{"type": "text", "text": "."}, *content],
        }
        messages = [*request["messages"], message, result]
        return client.chat.completions.create(
            model=model, messages=messages, max_tokens=1
        ).usage.prompt_tokens

    picture = part("image", data_url(PICTURE), detail="low")
    assert (
        prompt_tokens(streamed.message, picture) == prompt_tokens(first.message.model_dump()) + 12
    )


def test_completions(client, endless, engine, model):
    expected = engine.generate("the ", max_tokens=16, ignore_eos=True).text
    ids = tiny.tokenizer().encode("the ")
    for prompt in ("the ", ids, ["the "], [ids]):
        assert (
            client.completions.create(model=model, prompt=prompt, **GO_ON).choices[0].text
            == expected
        )
    chunks = client.completions.create(model=model, prompt="the ", stream=True, echo=True, **GO_ON)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "the " + expected

    reply = client.completions.create(
        model=str(endless),
        prompt=["a", "bc"],
        n=2,
        logprobs=1,
        max_tokens=3,
        logit_bias={"64": 100},
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)
    logprobs = reply.choices[3].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["a"] * 3, [0, 1, 2])
    assert [top["a"] for top in logprobs.top_logprobs] == logprobs.token_logprobs


def test_the_stream_helper_counts_each_token_once(client, model):
    options = {"n": 2, "logprobs": True, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    messages = [{"role": "user", "content": "hi"}]
    with client.chat.completions.stream(model=model, messages=messages, **options) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [3, 3]


def test_an_echo_keeps_control_tokens(client, model):
    for prompt in ("a<|im_end|>", [64, tiny.END]):
        answer = client.completions.create(model=model, prompt=prompt, echo=True, max_tokens=1)
        assert answer.choices[0].text.startswith("a<|im_end|>")


def test_models(client, model, endless, siglip, whisper, ming):
    served = {entry.id: entry.abilities for entry in client.models.list()}
    talks = ["chat", "generate"]
    assert served == {
        model: talks,
        str(endless): talks,
        str(siglip.folder): ["embed"],
        str(whisper.folder): ["transcribe"],
        str(ming.folder): ["generate", "speak"],
    }
    assert client.models.retrieve(model).id == model
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(**asking("hi", model="gpt-9"))
    assert caught.value.code == "model_not_found"


def test_the_async_client_on_two_models_at_once(server, client, model, endless):
    requests = [
        asking(f"hi {i}", model=m, max_tokens=30) for i in range(6) for m in (model, str(endless))
    ]

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as twin:

            async def streamed(request):
                chunks = await twin.chat.completions.create(**request, stream=True)
                return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

            whole = await twin.chat.completions.create(**requests[0])
            return whole.choices[0].message.content, await asyncio.gather(*map(streamed, requests))

    expected = [client.chat.completions.create(**r).choices[0].message.content for r in requests]
    assert asyncio.run(main()) == (expected[0], expected)
