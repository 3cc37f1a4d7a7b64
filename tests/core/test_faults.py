"""Faults on the engine's own thread."""

import gc
import threading

import pytest
from starlette.testclient import TestClient

from inlaid import Engine, Image, InlaidError, progress
from inlaid.scheduling.scheduler import Scheduler
from inlaid.server.app import create_app
from inlaid.server.settings import Settings
from inlaid.tasks.generation import Request
from tests import tiny
from tests.driving import chat_request, is_idle, run_together
from tests.server.running import CHAT, asking


class Panic(BaseException):
    """What a panic in a Rust library raises."""


def raising(fault):
    def fail(*_):
        raise fault("planted")

    return fail


def within_patience(call):
    """Its result or its error. A call that hangs fails the test, and not the whole run."""
    outcome = []

    def run():
        try:
            outcome.append(call())
        except InlaidError as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(30)
    assert outcome, "the call hangs"
    return outcome[0]


@pytest.mark.parametrize(
    ("place", "fault"), [("sampler", Panic), ("decoder", SystemExit), ("encoder", GeneratorExit)]
)
def test_any_exception_fails_only_its_request(engine, monkeypatch, place, fault):
    owner, name = {
        "sampler": (Request, "step"),
        "decoder": (engine._core._runner, "run"),
        "encoder": (engine._core._encoders, "_keep"),
    }[place]
    question = [Image(tiny.picture(40, 40)), "What is it?"]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raising(fault))
        assert "planted" in str(within_patience(lambda: engine.chat(question, max_tokens=1)))
    assert within_patience(lambda: engine.chat(question, max_tokens=1)).token_ids
    assert is_idle(engine)


@pytest.mark.parametrize("method", ["add", "remove"])
def test_an_engine_that_cannot_go_on_says_so_everywhere(llama, monkeypatch, caplog, method):
    with TestClient(create_app(Settings([str(llama.folder)])), "http://localhost") as client:
        monkeypatch.setattr(Scheduler, method, raising(Panic))
        for _ in range(2):
            response = within_patience(lambda: client.post(CHAT, json=asking("hi")))
            assert (response.status_code, "has stopped" in response.text) == (500, True)
        assert client.get("/health").status_code == 503
    assert "the engine has stopped: Panic in" in caplog.text


def test_a_failure_that_needs_a_batch_is_logged_once_without_its_message(engine, caplog):
    run = engine._core._runner.run
    engine._core._runner.run = lambda chunks: raising(IndexError)() if chunks[1:] else run(chunks)
    requests = [chat_request(engine, text, max_tokens=4, ignore_eos=True) for text in "ab"]
    assert [len(reply.token_ids) for reply in run_together(engine, requests)[0]] == [4, 4]
    (record,) = caplog.records
    assert "each is run alone: IndexError in" in record.message
    assert "IndexError: planted" not in record.message
    assert engine._core.retried_steps > 1


@pytest.mark.parametrize("ending", ["collected", "closed", "its own"])
def test_an_engine_can_end_on_an_engines_thread(llama, ending):
    """The other engine is busy, so it is waiting for the turn that this one holds."""
    others = [Engine(llama.folder)]
    core = others[0]._core
    with Engine(llama.folder) as engine:

        def end(*_):
            if others:
                core.submit(chat_request(others[0], "hi", ignore_eos=True), lambda event: None)
                while not core._active:
                    threading.Event().wait(0.001)
                if ending == "closed":
                    others[0].close()
                others.clear()
                gc.collect()
                if ending == "its own":
                    engine.close()

        def ask():
            progress.callback.set(end)
            return engine.chat("hi", max_tokens=1)

        assert within_patience(ask).token_ids
    core._thread.join(30)
    assert not core._thread.is_alive()
