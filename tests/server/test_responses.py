"""The Responses API, through the official client, and each event against that client's types."""

import json
import time

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from inlaid.results import Delta, Reply
from inlaid.server.errors import ApiError
from inlaid.server.responses.formatter import ResponseFormatter
from inlaid.server.responses.schemas import ResponseRequest
from inlaid.server.responses.store import ExpiringCache, ResponseStore
from inlaid.server.responses.translation import chat_request
from tests import tiny
from tests.documents import pages
from tests.server.running import CHAT, asking, data_url, encoded, part
from tests.server.test_openai_client import TOOLS, Verdict

RESPONSES = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PICTURE = data_url(encoded(tiny.picture(130, 70)))
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
# The random model says "a" until it may end, which it then prefers.
SAYING = {"logit_bias": {"64": 50, str(tiny.END): 100}, "min_tokens": 3}


def events_of(server, body):
    events = []
    for block in server.call(RESPONSES, body | {"stream": True}).text.strip().split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return checked(events)


def checked(events):
    for event in events:
        EVENT.validate_json(json.dumps(event))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def kinds(events):
    return [event["type"].removeprefix("response.") for event in events]


def test_a_response_is_the_answer_that_chat_gives(server):
    pdf, file = data_url(pages.lines("One", "Two")), {"filename": "two.pdf", "pages": "2"}
    chat = asking(
        part("image", PICTURE), {"type": "file", "file": file | {"file_data": pdf}}, "Hm?"
    )
    chat["messages"].insert(0, {"role": "system", "content": "Be brief."})
    expected = server.call(CHAT, chat | {"max_tokens": 12, "ignore_eos": True}).json
    content = [
        {"type": "input_image", "image_url": PICTURE},
        {"type": "input_file", "file_data": pdf, **file},
        {"type": "input_text", "text": "Hm?"},
    ]
    body = {"instructions": "Be brief.", "input": [{"role": "user", "content": content}]}
    answer = server.call(RESPONSES, body | {"max_output_tokens": 12, "ignore_eos": True})
    response = Response.model_validate_json(answer.text)
    assert response.output_text == expected["choices"][0]["message"]["content"] != ""
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.input_tokens == expected["usage"]["prompt_tokens"]
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert response.usage.output_tokens == 12


def test_a_stream_builds_its_last_events_response(server, client, model):
    events = events_of(server, {"input": "hi", **SAYING})
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * 3,
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert events[-1]["response"]["output"] == [events[-2]["item"]]
    with client.responses.stream(model=model, input="hi", extra_body=SAYING) as stream:
        assert stream.get_final_response().output_text == "aaa"


def test_a_typed_result(client, model):
    request = {"model": model, "input": "hi", "text_format": Verdict, "max_output_tokens": 200}
    parsed = client.responses.parse(**request).output_parsed
    assert isinstance(parsed, Verdict)
    with client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_a_call_and_its_result_by_resending_by_reference_and_by_chaining(server, client, model):
    choice = {"type": "function", "name": "oven"}
    body = {"input": "hi", "tools": FLAT_TOOLS, "tool_choice": choice, "max_output_tokens": 200}
    events = events_of(server, body)
    first = Response.model_validate(events[-1]["response"])
    (call,) = first.output
    assert (call.name, call.status, events[2]["item"]["arguments"]) == ("oven", "completed", "")
    assert events[3]["delta"] == call.arguments

    asked = {"role": "user", "content": "hi"}
    function = {"name": "oven", "arguments": call.arguments}
    messages = [
        asked,
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "hot"},
    ]
    expected = server.call(CHAT, {"messages": messages, "max_tokens": 8, "ignore_eos": True}).json
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "hot"}
    for fields in (
        {"input": [asked, call, result]},
        {"input": [asked, {"type": "item_reference", "id": call.id}, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        options = {"max_output_tokens": 8, "extra_body": {"ignore_eos": True}}
        second = client.responses.create(model=model, **fields, **options)
        assert second.usage.input_tokens == expected["usage"]["prompt_tokens"]
        assert second.output_text == expected["choices"][0]["message"]["content"]


def test_a_response_is_kept_until_it_is_deleted_unless_store_is_false(client, model):
    def create(**fields):
        return client.responses.create(model=model, input="hi", extra_body=SAYING, **fields)

    kept, unkept = create(), create(store=False)
    assert client.responses.retrieve(kept.id) == kept
    client.responses.delete(kept.id)
    for response in kept, unkept:
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            client.responses.retrieve(response.id)
        with pytest.raises(openai.NotFoundError, match=response.id):
            create(previous_response_id=response.id)
        with pytest.raises(openai.NotFoundError, match=response.output[0].id):
            client.responses.create(model=model, input=[{"id": response.output[0].id}])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"background": True}, "background is not supported"),
        ({"input": []}, "input is empty"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "type must be message"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "needs file_data"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]},
            "send a data URL",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, cause):
    answer = server.call(RESPONSES, {"input": "hi"} | fields)
    assert answer.status == 400
    assert cause in answer.json["error"]["message"]


def test_thinking_text_and_calls_become_items_and_come_back_as_one_message():
    call = {"id": "call_1", "type": "function", "function": {"name": "oven", "arguments": "{}"}}
    counts = {"token_ids": [], "prompt_tokens": 1, "cached_tokens": 0, "timings": {}}
    said = {"text": "\n\nWait.\n", "reasoning": "Hm, so.", "tool_calls": [call]}
    reply = Reply(**said, finish_reason="tool_calls", **counts)
    deltas = [
        *(Delta(reasoning="Hm,"), Delta(reasoning=" so."), Delta(text="\n\n"), Delta(text="Wait.")),
        *(Delta(text="\n"), Delta(tool_calls=[call]), Delta(reply=reply)),
    ]
    usage = {"prompt_tokens": 1, "completion_tokens": 7, "total_tokens": 8}
    usage |= {"prompt_tokens_details": {"cached_tokens": 0}}
    usage |= {"completion_tokens_details": {"reasoning_tokens": 2}}

    kept, body = [], ResponseRequest(input="hi")
    formatter = ResponseFormatter("model", body, kept.append)
    events = formatter.first_chunks(1) + [e for delta in deltas for e in formatter.chunks(0, delta)]
    streamed = checked([*events, formatter.usage_chunk(usage)])[-1]["response"]
    assert kinds(events).count("reasoning_summary_text.delta") == 2
    assert streamed["usage"]["output_tokens_details"] == {"reasoning_tokens": 2}
    whole = ResponseFormatter("model", body, kept.append).response([reply], usage)
    assert kept == [streamed, whole]
    for response in kept:
        (message,) = chat_request(body, map(json.dumps, response["output"])).messages
        expected = {"content": reply.text, "reasoning_content": "Hm, so.", "tool_calls": [call]}
        assert message.plain() == {"role": "assistant", **expected}


def test_a_stream_that_fails_ends_with_events_that_say_so():
    formatter = ResponseFormatter("model", ResponseRequest(input="hi"), pytest.fail)
    events = formatter.first_chunks(1) + formatter.chunks(0, Delta(text="Well"))
    *_, error, failed = checked(events + formatter.failure_chunks(ApiError(500, "it broke")))
    assert error["message"] == error["error"]["message"] == "it broke"
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")


def test_the_cache_is_bounded_in_bytes_and_in_time(monkeypatch):
    cache = ExpiringCache(35_000, 60)
    for key in "abcd":
        cache.put(key, ["x" * 10_000])
        assert cache.get("a")
    cache.put("huge", ["x" * 35_000])
    assert [key for key in ("a", "b", "c", "d", "huge") if cache.get(key)] == ["a", "c", "d"]
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (cache.get("a"), cache.nbytes) == (None, 0)


def test_references_cannot_multiply_past_the_limit_of_a_body():
    store = ResponseStore(max_body=10_000)
    store.keep([], {"id": "resp_1", "output": [{"id": "msg_1", "content": "x" * 4000}]})
    assert len(store.conversation(ResponseRequest(input=[{"id": "msg_1"}] * 2))) == 2
    with pytest.raises(ApiError, match="begin a new one"):
        store.conversation(ResponseRequest(input=[{"id": "msg_1"}] * 3))


def test_half_of_a_surrogate_pair_is_taken_as_in_chat(server):
    expected = server.call(CHAT, {"messages": [{"role": "user", "content": "a\ud83d"}], **SAYING})
    answer = server.call(RESPONSES, {"input": "a\ud83d", **SAYING})
    assert answer.json["usage"]["input_tokens"] == expected.json["usage"]["prompt_tokens"]
