"""The habits of frameworks and of programs written for other servers."""

import pytest

from tests import tiny
from tests.families.whisper import babble
from tests.media.makers import make_wav
from tests.server.running import CHAT, asking, data_url, encoded, part, serving, until


def test_fields_that_a_framework_adds_to_messages_change_nothing(server):
    def ask(extra):
        picture = part("image", data_url(encoded(tiny.picture(40, 40))), **extra) | extra
        call = {"id": "a", "function": {"name": "oven", "arguments": "{}", **extra}, **extra}
        messages = [
            {"role": "user", "content": [picture, {"type": "text", "text": "hi", **extra}]},
            {"role": "assistant", "tool_calls": [call], **extra},
            {"role": "tool", "tool_call_id": "a", "content": "hot", **extra},
        ]
        answer = server.call(CHAT, {"messages": messages, "max_tokens": 8}).json
        return answer["choices"], answer["usage"]["prompt_tokens"]

    assert ask({"provider_specific_fields": {"refusal": None}}) == ask({})


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"include": [], "background": False, "functions": [], "extra": {}}, 200),
        ({"reasoning_effort": "none"}, 200),
        ({"include": ["logprobs"]}, 400),
        ({"mirostat": 0}, 400),
        ({"enable_thinking": False}, 400),
    ],
)
def test_an_unknown_parameter_passes_only_if_it_asks_for_nothing(server, fields, status):
    assert server.call(CHAT, asking("hi", **fields)).status == status


@pytest.mark.parametrize(
    ("path", "body", "status", "remedy"),
    [
        ("/chat/completions", {}, 404, "end the client's base URL with /v1"),
        ("/v1/tokenize", {}, 404, "it is at /tokenize"),
        ("/v1/assistants", {}, 404, "/v1/chat/completions, /v1/responses"),
        (CHAT, None, 405, "use POST"),
        (CHAT, asking("hi", model="gpt-4o"), 404, "--alias"),
        ("/v1/embeddings", {"input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ("/tokenize", {}, 400, "either prompt or messages"),
        ("/detokenize", {"tokens": [5000]}, 400, "no token 5000"),
    ],
)
def test_a_refusal_says_what_to_do(server, path, body, status, remedy):
    answer = server.call(path, body)
    assert answer.status == status
    assert remedy in answer.json["error"]["message"]


def test_tokens_are_the_tokenizers_and_those_that_chat_counts(server):
    text = "the café " * 400 + "<|im_end|>"
    counted = server.call("/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert counted["tokens"] == tiny.tokenizer().encode(text)
    assert counted["token_strs"] == tiny.tokenizer().tokenize(text)
    assert counted["count"] == len(counted["tokens"]) > counted["max_model_len"]
    assert server.call("/detokenize", {"tokens": counted["tokens"]}).json == {"prompt": text}

    body = asking(part("image", data_url(encoded(tiny.picture(90, 40)))), "hi")
    counted = server.call("/tokenize", {"messages": body["messages"]}).json
    assert counted["count"] == server.call(CHAT, body).json["usage"]["prompt_tokens"]


def test_an_alias_stands_for_its_model_which_is_listed_once(tmp_path, llama):
    model = str(llama.folder)
    with serving(tmp_path, model, "-m", model, f"--alias=gpt-4o={model}", "--device=cpu") as server:
        assert f"Serving {model}, gpt-4o at" in server.log
        listed = server.call("/v1/models").json["data"]
        assert [(m["id"], m.get("alias_of")) for m in listed] == [(model, None), ("gpt-4o", model)]
        assert server.call(CHAT, asking("hi", model="gpt-4o")).json["model"] == model


@pytest.mark.parametrize("stream", [False, True])
def test_an_upload_that_goes_to_disk_is_logged_as_answered(server, client, whisper, stream):
    def logged():
        return [line for line in server.log.splitlines() if "/v1/audio/transcriptions" in line]

    before, sound = len(logged()), make_wav(babble(1).repeat(40), 640_000)
    assert len(sound) > 1 << 20
    with client.audio.transcriptions.with_streaming_response.create(
        model=str(whisper.folder), file=sound, stream=stream
    ) as response:
        response.read()
    assert " 200 " in until(lambda: logged()[before:])[0]
