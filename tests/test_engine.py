import asyncio
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inlaid import AsyncEngine, Engine, Image, InlaidError
from tests import tiny
from tests.driving import chat_request, is_idle, paused

LONG = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 3}


def test_a_stream_adds_up_to_the_reply(engine):
    *deltas, last = engine.stream([Image(tiny.picture(60, 50)), "Well?"], top_logprobs=2, **LONG)
    reply = last.reply
    assert not any(delta.reply for delta in deltas)
    assert "".join(delta.text for delta in [*deltas, last]) == reply.text
    assert [i for delta in [*deltas, last] for i in delta.token_ids] == reply.token_ids
    assert reply.text == tiny.tokenizer().decode(reply.token_ids, skip_special_tokens=True)
    assert (len(reply.token_ids), reply.finish_reason) == (40, "length")
    assert all(
        i in step and len(step) in (2, 3)
        for i, step in zip(reply.token_ids, reply.logprobs, strict=True)
    )
    assert 0 < reply.timings["prepared"] < reply.timings["first_token"] < reply.timings["total"]


def test_logprobs_are_those_before_any_adjustment(engine):
    plain = engine.chat("hi", max_tokens=1, top_logprobs=tiny.VOCAB)
    bent = engine.chat("hi", max_tokens=1, top_logprobs=0, temperature=0.1, logit_bias={7: 100})
    assert bent.logprobs == [{7: plain.logprobs[0][7]}]
    assert engine.chat("hi", max_tokens=1).logprobs is None


def test_the_end_token_stops_an_answer(engine):
    eager = {"logit_bias": {tiny.END: 100}, "max_tokens": 9}
    reply = engine.chat("hi", **eager)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [tiny.END], "stop")
    assert len(engine.chat("hi", min_tokens=3, **eager).token_ids) == 4
    assert len(engine.chat("hi", ignore_eos=True, **eager).token_ids) == 9


def test_a_stop_string_across_tokens_is_never_streamed(engine):
    letters = LONG | {"logit_bias": dict.fromkeys(range(64, 90), 50)}
    whole = engine.chat("hi", **letters).text
    deltas = list(engine.stream("hi", stop=["never", whole[20:24]], **letters))
    assert "".join(delta.text for delta in deltas) == whole[:20]
    assert deltas[-1].reply.finish_reason == "stop"
    assert engine.chat("hi", stop=whole[-3:] + "!", **letters).text == whole


def test_threads_get_their_own_answers(engine):
    questions = [f"Question {number}" * number for number in range(1, 13)]
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda question: engine.chat(question, **LONG).text, questions))
    assert together == [engine.chat(question, **LONG).text for question in questions]


def test_async_calls_equal_the_blocking_ones(smolvlm, engine):
    async def main():
        async with AsyncEngine(smolvlm.folder, device="cpu") as twin:
            chat, raw = await asyncio.gather(twin.chat("hi", **LONG), twin.generate("hi", **LONG))
            streamed = "".join([delta.text async for delta in twin.stream("hi", **LONG)])
            with pytest.raises(InlaidError, match="top_p"):
                await twin.chat("hi", top_p=7)
            return chat.text, streamed, raw.text

    expected = engine.chat("hi", **LONG).text
    assert asyncio.run(main()) == (expected, expected, engine.generate("hi", **LONG).text)


def test_cancelling_a_task_ends_its_request(smolvlm):
    async def main():
        async with AsyncEngine(smolvlm.folder) as twin:
            with paused(twin._core) as worker:
                task = asyncio.create_task(twin.chat("hi", ignore_eos=True))
                while worker._inbox.empty():
                    await asyncio.sleep(0.001)
                task.cancel()
                await asyncio.wait([task])
            assert is_idle(twin)

    asyncio.run(main())


def test_closing_ends_what_is_under_way(engine):
    events = []
    with paused(engine._core) as worker:
        worker.submit(chat_request(engine, "hi"), events.append)
        closer = threading.Thread(target=engine.close)
        closer.start()
        while worker._inbox.qsize() < 2:
            closer.join(0.001)
    closer.join()
    assert ["closed" in str(event) for event in events] == [True]
    with pytest.raises(InlaidError, match="closed"):
        engine.chat("hi")


def test_a_forgotten_engine_lets_go_of_its_thread_and_weights(llama):
    engine = Engine(llama.folder)
    engine.chat("hi", max_tokens=3)
    thread, decoder = engine._core._thread, weakref.ref(engine._core._runner._model.decoder)
    del engine
    gc.collect()
    assert not thread.is_alive()
    assert decoder() is None


@pytest.mark.parametrize(
    "option", [{"precision": "int3"}, {"threads": 0}, {"device": "abacus"}, {"memory": "lots"}]
)
def test_a_bad_option_is_named(llama, option):
    with pytest.raises(InlaidError, match=next(iter(option))):
        Engine(llama.folder, **option)


def test_an_unknown_instruction_set_is_refused(llama, monkeypatch):
    monkeypatch.setenv("INLAID_ISA", "mmx")
    with pytest.raises(InlaidError, match="'mmx' cannot run here"):
        Engine(llama.folder, device="cpu")


def test_without_the_kernels_torch_runs_with_a_warning(llama, monkeypatch):
    with Engine(llama.folder, precision="fp32", device="cpu") as engine:
        expected = engine.chat("hi", max_tokens=8).token_ids
    monkeypatch.setitem(sys.modules, "inlaid.ops.cpu", None)
    with (
        pytest.warns(RuntimeWarning, match="slower torch"),
        Engine(llama.folder, device="cpu") as engine,
    ):
        assert engine.chat("hi", max_tokens=8).token_ids == expected


def test_numpy_numbers_are_numbers(engine):
    plain = engine.chat("hi", seed=3, temperature=1, max_tokens=5)
    typed = engine.chat("hi", seed=np.int64(3), temperature=np.float32(1), max_tokens=np.int8(5))
    assert typed.token_ids == plain.token_ids


@pytest.mark.parametrize("schema", [{"total": "number"}, {"name": "a", "schema": {"type": "null"}}])
def test_a_schema_that_allows_anything_is_a_mistake(engine, schema):
    with pytest.raises(InlaidError, match="constrains nothing"):
        engine.chat("hi", schema=schema)
