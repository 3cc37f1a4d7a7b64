"""However a request is scheduled, it gets the answer that it would get alone."""

import pytest

from inlaid import Engine, Image, Video
from inlaid.runtime.pages import PagePool
from tests import tiny
from tests.compare import OBSERVED, largest_gap, table
from tests.driving import chat_request, is_idle, run_together

SAMPLING = OBSERVED | {"max_tokens": 70, "temperature": 1.0, "seed": 5}
CONVERSATIONS = [
    ["Some words that end short of a chunk", Image(tiny.picture(150, 70, 1)), "What is it?"],
    "A short one",
    [Image(tiny.picture(30, 40, 2), detail="low"), Image(tiny.picture(40, 30, 3), detail="low")],
    [Video([tiny.picture(64, 48, seed) for seed in (4, 5)]), "What happens?"],
    "the long one, which spans two chunks of keys " * 7,
]


@pytest.fixture(scope="module", params=["native-int8", "native-bf16", "native-fp32", "torch-fp32"])
def setup(request, smolvlm):
    backend, precision = request.param.split("-")

    def open_engine():
        with pytest.MonkeyPatch.context() as patch:
            if backend == "torch":
                patch.setenv("INLAID_ISA", "torch")
            return Engine(smolvlm.folder, precision=precision, device="cpu")

    plain = []
    for conversation in CONVERSATIONS:
        with open_engine() as engine:
            plain.append(engine.chat(conversation, **SAMPLING))

    def check(replies):
        for reply, expected in zip(replies, plain, strict=True):
            assert (reply.token_ids, reply.text) == (expected.token_ids, expected.text)
            # The kernels agree to the bit. torch's sums vary with the shape of the batch.
            assert largest_gap(table(reply), table(expected)) <= (1e-4 if backend == "torch" else 0)

    return open_engine, check


def together(engine):
    return run_together(engine, [chat_request(engine, c, **SAMPLING) for c in CONVERSATIONS])


@pytest.mark.parametrize("step_tokens", [5, 41])
def test_chunked(setup, step_tokens):
    open_engine, check = setup
    with open_engine() as engine:
        engine._worker.scheduler.step_tokens = step_tokens
        check([engine.chat(conversation, **SAMPLING) for conversation in CONVERSATIONS])


def test_cached(setup):
    open_engine, check = setup
    with open_engine() as engine:
        together(engine)
        encodes = engine._worker.encoded.encodes
        replies = [engine.chat(conversation, **SAMPLING) for conversation in CONVERSATIONS]
        assert engine._worker.encoded.encodes == encodes
    assert [r.cached_tokens for r in replies] == [(r.prompt_tokens - 1) // 32 * 32 for r in replies]
    check(replies)


def test_batched(setup):
    open_engine, check = setup
    with open_engine() as engine:
        replies, order = together(engine)
    assert len(set(order[100:110])) == len(CONVERSATIONS)
    check(replies)


def test_preempted_with_no_room_for_encoder_rows(setup):
    open_engine, check = setup
    with open_engine() as engine:
        worker = engine._worker
        worker.scheduler.pool, worker.encoded._capacity = PagePool(13), 0
        replies, _ = together(engine)
        assert worker.scheduler.preemptions > 0
        assert is_idle(engine)
    check(replies)
