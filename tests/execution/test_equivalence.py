"""In every family, however a request is scheduled, it gets the answer that it would get alone."""

from importlib import import_module
from types import SimpleNamespace

import pytest

from inlaid import Engine
from inlaid.ops import pages_for
from inlaid.scheduling.pages import PagePool
from inlaid.scheduling.snapshots import UNSETTLED_TOKENS
from tests import families
from tests.compare import OBSERVED, largest_gap, table
from tests.driving import chat_request, is_idle, run_together

SAMPLING = OBSERVED | {"max_tokens": 40, "temperature": 1.0, "seed": 5}


@pytest.fixture(scope="module", params=families.NAMES)
def family(request, tmp_path_factory):
    module, folder = (
        import_module(f"tests.families.{request.param}"),
        tmp_path_factory.mktemp("family"),
    )
    module.write(folder)
    media = module.media()
    conversations = [
        *(
            ["Words that end short of a chunk", item, f"What is {i}?"]
            for i, item in enumerate(media)
        ),
        "A short one",
        ["Two at once", *media[:2]],
        "the long one, which spans two chunks of keys " * 7,
    ]

    def open_engine(backend, precision):
        with pytest.MonkeyPatch.context() as patch:
            if backend == "torch":
                patch.setenv("INLAID_ISA", "torch")
            return Engine(folder, precision=precision, device="cpu")

    return SimpleNamespace(open_engine=open_engine, conversations=conversations)


@pytest.fixture(scope="module", params=["native-int8", "torch-fp32"])
def plain(request, family):
    backend, precision = request.param.split("-")
    replies = []
    for conversation in family.conversations:
        with family.open_engine(backend, precision) as engine:
            replies.append(engine.chat(conversation, **SAMPLING))

    def check(others):
        for other, reply in zip(others, replies, strict=True):
            assert (other.token_ids, other.text) == (reply.token_ids, reply.text)
            # The kernels agree to the bit. torch's sums vary with the shape of the batch.
            assert largest_gap(table(other), table(reply)) <= (1e-4 if backend == "torch" else 0)

    return SimpleNamespace(backend=backend, precision=precision, replies=replies, check=check)


@pytest.fixture
def engine(family, plain):
    with family.open_engine(plain.backend, plain.precision) as engine:
        yield engine


def together(engine, family):
    return run_together(engine, [chat_request(engine, c, **SAMPLING) for c in family.conversations])


def test_chunked(engine, family, plain):
    engine._core.scheduler.step_tokens = 13
    plain.check([engine.chat(conversation, **SAMPLING) for conversation in family.conversations])


def test_batched_and_then_cached(engine, family, plain):
    replies, order = together(engine, family)
    assert len(set(order[len(order) // 2 :][:10])) > 2
    plain.check(replies)

    encodes = engine._core.encoded.encodes
    replies, _ = together(engine, family)
    assert engine._core.encoded.encodes == encodes
    redone = UNSETTLED_TOKENS if engine._core.scheduler.snapshots.pool.size else 1
    for reply in replies:
        assert (
            (reply.prompt_tokens - redone) // 32 * 32 <= reply.cached_tokens < reply.prompt_tokens
        )
    plain.check(replies)


def test_preempted_with_no_room_for_encoder_rows(engine, family, plain):
    scheduler, longest = engine._core.scheduler, max(r.prompt_tokens for r in plain.replies)
    scheduler.pool, engine._core.encoded._capacity = PagePool(pages_for(longest + 40)), 0
    advance = scheduler.advance

    def advance_and_crowd(chunk):
        """Wherever the pool's size would let a sequence off, it is preempted all the same."""
        advance(chunk)
        sequence = chunk.sequence
        if chunk.end == len(sequence.prompt.token_ids) + 20 and not sequence.preempted:
            engine._core._inbox.put(
                lambda: sequence in scheduler.running and scheduler.preempt(sequence)
            )

    scheduler.advance = advance_and_crowd
    replies, _ = together(engine, family)
    assert scheduler.preemptions >= len(replies)
    assert is_idle(engine)
    plain.check(replies)


def test_a_step_that_fails_midway_is_done_again(engine, family, plain):
    run, batches, failures = engine._core._runner.run, [], []

    def run_and_fail(chunks):
        logits = run(chunks)
        if len(chunks) > 1:
            batches.append(chunks)
            if len(batches) % 5 == 1:
                failures.append(any(c.sequence.generated for c in chunks))
                raise MemoryError
        return logits

    engine._core._runner.run = run_and_fail
    plain.check(together(engine, family)[0])
    assert set(failures) == {False, True}  # Among prompts alone, and among answers.
    assert engine._core.retried_steps == len(failures)


def test_native_equals_torch(family):
    tables = []
    for backend in ("native", "torch"):
        with family.open_engine(backend, "fp32") as engine:
            tables.append([table(reply) for reply in together(engine, family)[0]])
    assert max(largest_gap(*pair) for pair in zip(*tables, strict=True)) < 2e-4


def test_recordings_keep_no_logits(engine):
    """The memory plan counts the logits of one step, and there is a recording for each size."""
    engine.chat("A short one", **SAMPLING)
    runner = engine._core._runner
    *_, (_, latest) = runner._executor._recordings.values()
    assert latest().shape[1] == runner._spec.width != runner._spec.choices
