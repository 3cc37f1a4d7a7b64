"""Failures inside the engine, which a real server cannot be made to have on demand."""

import json

import pytest
from starlette.testclient import TestClient

from inlaid.server.app import create_app
from inlaid.server.settings import Settings
from inlaid.tasks.generation import Request
from tests.server.running import CHAT, asking


@pytest.fixture
def failing_at(llama, monkeypatch):
    def post(token):
        step = Request.step

        def failing(request, logits):
            if len(request._deltas) == token:
                raise ZeroDivisionError("planted")
            return step(request, logits)

        monkeypatch.setattr(Request, "step", failing)
        return client.post(CHAT, json=asking("hi", stream=True, max_tokens=900, ignore_eos=True))

    with TestClient(create_app(Settings([str(llama.folder)])), "http://localhost") as client:
        yield post


def test_before_the_first_token_it_is_a_status(failing_at):
    response = failing_at(0)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


def test_later_it_is_the_streams_last_event(failing_at):
    *_, error, done = failing_at(800).text.strip().split("\n\n")
    assert "planted" in json.loads(error[6:])["error"]["message"]
    assert done == "data: [DONE]"


def test_a_lazy_model_that_cannot_load_is_tried_again(llama_copy):
    weights, aside = llama_copy / "model.safetensors", llama_copy / "aside"
    weights.rename(aside)
    with TestClient(
        create_app(Settings([str(llama_copy)], lazy=True)), "http://localhost"
    ) as client:
        assert client.post(CHAT, json=asking("hi")).status_code == 503
        aside.rename(weights)
        assert client.post(CHAT, json=asking("hi")).status_code == 200
