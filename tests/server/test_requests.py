"""Bad requests, and clients that misbehave."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests import tiny
from tests.media.makers import make_wav
from tests.server.running import CHAT, asking, data_url, encoded, part, serving, until

FOREVER = {"max_tokens": None, "ignore_eos": True}
ODD = "a\x00\x1b\uffff\ud83d"
SOUND = data_url(make_wav(np.zeros(800, np.int16), 8000)).partition(",")[2]


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (asking("hi", prediction={"type": "content"}), "prediction.content"),
        (asking("hi", audio={"voice": "alloy"}), "audio is not supported"),
        (asking("hi", modalities=["audio"]), "modalities"),
        (asking("hi", store=True), "store"),
        (asking("hi", reasoning_effort="high"), "reasoning_effort"),
        (asking("hi", top_logprobs=2), "needs logprobs"),
        (asking("hi", temperature=-1), "temperature"),
        (asking("hi", n=0), "n: "),
        (asking("hi", tool_choice="required"), "tool_choice"),
        (asking("hi", chat_template_kwargs={"messages": []}), "cannot replace"),
        (asking("hi", response_format={"type": "json_schema"}), "response_format"),
        (asking("hi", response_format=schema({"type": "colour"})), "cannot be enforced"),
        (asking("hi", response_format=schema({"$ref": "#/nowhere"})), "cannot be enforced"),
        (asking("hi", logit_bias=dict.fromkeys(range(tiny.VOCAB), "-inf")), "logit_bias"),
        (asking("hi", continue_final_message=True), "last message from the assistant"),
        (asking("x" * 5000), "too long"),
        (asking({"type": "file", "file": {}}), "messages.0.content.0"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "in tool_calls"),
        (asking(part("image", data_url(encoded(tiny.picture(99, 99))[:200]))), "truncated"),
        (
            asking({"type": "input_audio", "input_audio": {"data": SOUND, "format": "wav"}}),
            "no audio",
        ),
        (asking(part("audio", f"data:audio/wav;base64,{SOUND}")), "no audio"),
        ({"messages": []}, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_status_and_its_cause(server, body, cause, stream):
    response = server.call(CHAT, body | {"stream": stream})
    assert response.status == 400
    assert cause in response.json["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"seed": ' + b"9" * 9999 + b"}"],
    ids=lambda body: repr(body[:9]),
)
def test_a_body_that_is_no_json_object(server, body):
    response = server.call(CHAT, body)
    assert (response.status, response.json["error"]["type"]) == (400, "invalid_request_error")


def test_a_last_message_is_continued_or_left_closed(server, endless):
    def prompt_tokens(**fields):
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "one,"}]
        body = {"messages": messages, "max_tokens": 1, "model": str(endless)} | fields
        return server.call(CHAT, body).json["usage"]["prompt_tokens"]

    continued = prompt_tokens(continue_final_message=True)
    assert prompt_tokens(continue_final_message=True, add_generation_prompt=False) == continued
    assert prompt_tokens(add_generation_prompt=False) == continued + 2  # The turn's end, a newline.
    assert prompt_tokens() > continued + 2


@pytest.mark.parametrize("arguments", ['{"text": "cu', "", None, {"text": "whole"}])
def test_an_earlier_call_need_not_be_json_text(server, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "no"}]
    assert server.call(CHAT, {"messages": messages, "max_tokens": 1}).status == 200


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, asking(ODD, stop=ODD, user=ODD)),
        (CHAT, asking("hi", response_format=schema({"enum": [ODD]}))),
        ("/v1/completions", {"prompt": ODD, "echo": True, "max_tokens": 1}),
        ("/v1/embeddings", {"input": ODD}),
    ],
)
def test_any_text_that_json_can_hold_is_taken(server, route, body):
    response = server.call(route, body)
    assert response.status == 200
    assert any("U+FFFD" in line for line in response.json["warnings"])


def test_nulls_count_as_absent(server):
    assert (
        server.call(CHAT, asking("hi", audio=None, n=None, stream=None, tools=None)).status == 200
    )


@pytest.mark.parametrize("field", [{"suffix": "x"}, {"best_of": 2}, {"echo": True, "logprobs": 0}])
def test_what_completions_cannot_honour_is_named(server, field):
    response = server.call("/v1/completions", {"prompt": "hi"} | field)
    assert (response.status, response.json["error"]["param"]) == (400, next(iter(field)))


def test_unknown_routes_get_the_error_object(server):
    assert server.call("/v1/nothing").json["error"]["message"].startswith("there is no GET")
    assert server.call(CHAT).status == 405


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(server, endless, stream):
    connection = server.open(CHAT, asking("hi", model=str(endless), stream=stream, n=2, **FOREVER))
    until(lambda: server.metric("inlaid_running") == 2)
    assert server.call(CHAT, asking("The other model gets its turn")).status == 200
    connection.close()
    until(lambda: not server.metric("inlaid_running"), seconds=10)
    assert server.metric("inlaid_kv_pages_free") == server.metric("inlaid_kv_pages")
    assert server.metric("inlaid_requests_in_flight") == 0


def test_the_log_has_a_line_a_request_and_none_of_its_content(server):
    def lines():
        return [line for line in server.log.splitlines() if "/metrics" not in line]

    until(lambda: not server.metric("inlaid_requests_in_flight"))
    before, first_tokens = len(lines()), server.metric("inlaid_first_token_seconds_count")
    server.call(CHAT, asking("a secret", ignore_eos=True))
    server.call(CHAT, asking("a secret", model="secret\nforged line"))
    server.call("/secret?secret")
    good, unknown, lost = until(lambda: lines()[before + 2 :] and lines()[before:])
    assert f"POST {CHAT} 200" in good
    assert "generated=4" in good
    assert " 404 " in unknown
    assert "GET - 404" in lost
    assert "secret" not in server.log
    assert server.metric("inlaid_first_token_seconds_count") == first_tokens + 1
    assert server.metric("inlaid_token_seconds_sum") > 0
    assert server.metric("process_resident_memory_bytes") > 0


def test_limits_and_draining(tmp_path, endless):
    with serving(tmp_path, endless, "--max-requests=1", "--max-body=1MB") as server:
        assert server.call(CHAT, b" " * 1_000_001).status == 413
        assert server.call(CHAT, iter([b" " * 500_001] * 2)).status == 413
        assert server.call(CHAT, b"[" + b"," * 500_001).status == 413

        held = server.open(CHAT, asking("hi", **FOREVER))
        until(lambda: server.metric("inlaid_running"))
        refused = server.call(CHAT, asking("hi"))
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert server.call("/health").status == 200
        held.close()
        until(lambda: not server.metric("inlaid_requests_in_flight"))

        last = server.open(
            CHAT, asking("hi", max_tokens=3000, ignore_eos=True, stream=True)
        ).getresponse()
        server.process.send_signal(signal.SIGTERM)
        _, *chunks, done = last.read().decode().strip().split("\n\n")
        assert (len(chunks), done) == (3000, "data: [DONE]")
        assert json.loads(chunks[-1][6:])["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_a_taken_port_is_one_line(server, endless):
    command = [sys.executable, "-m", "inlaid", "serve", endless, "--port", str(server.port)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "cannot listen" in result.stderr


@pytest.mark.real_weights
def test_the_default_model_is_loaded_at_first_use(tmp_path):
    with serving(tmp_path) as server:
        assert server.call("/health").status == 200
        assert not server.metric("inlaid_kv_pages")
        reply = server.call(CHAT, asking("What is the capital of France?", max_tokens=20)).json
        assert "Paris" in reply["choices"][0]["message"]["content"]
