"""No request harms another."""

from dataclasses import replace

import numpy as np
import pytest

from inlaid import Image, InlaidError
from inlaid.execution import encoding
from inlaid.tasks.chat import prepare_completion
from inlaid.tasks.generation import Request
from tests import tiny
from tests.compare import OBSERVED
from tests.driving import chat_request, is_idle, run_together


def shade(value):
    return Image(np.full((40, 40, 3), value, np.uint8), detail="low")


def with_span(request, **changes):
    prompt = request.sequence.prompt
    request.sequence.prompt = replace(prompt, spans=[replace(prompt.spans[0], **changes)])
    return request


def test_a_stream_goes_on_between_the_layers_of_an_encode(engine, monkeypatch):
    monkeypatch.setattr(encoding, "LONGEST_SLICE_SECONDS", 0)
    requests = [
        chat_request(engine, [shade(1)], max_tokens=1),
        chat_request(engine, "talk", max_tokens=20, ignore_eos=True),
    ]
    _, order = run_together(engine, requests)
    assert order.index(0) >= 4  # One tile of two layers, each of which pauses twice.


def test_each_failure_stays_with_its_own_request(engine):
    expected = engine.chat("a good one", **OBSERVED)
    overflowing = Request(
        prepare_completion(engine._service, None, (), np.zeros((32, 72)), OBSERVED)
    )
    overflowing.sequence.prompt.spans[0].payload[:] = np.inf
    outside_the_table = chat_request(engine, "bad ids")
    outside_the_table.sequence.token_ids[3] = 10**6
    (miscounted, broken, overflowed, crashed, good), _ = run_together(
        engine,
        [
            with_span(chat_request(engine, [shade(1)]), length=5),
            with_span(chat_request(engine, [shade(2)]), payload=None),
            overflowing,
            outside_the_table,
            chat_request(engine, "a good one", **OBSERVED),
        ],
    )
    assert "9 rows for 5 placeholders" in str(miscounted)
    assert "not finite" in str(overflowed)
    assert all(isinstance(result, InlaidError) for result in (broken, crashed))
    assert good.logprobs == expected.logprobs
    assert is_idle(engine)


def test_pictures_are_told_apart_by_content_not_by_name_or_ids(engine, tmp_path):
    path, replies = tmp_path / "picture.png", []
    for seed in (1, 2, 1):
        tiny.picture(90, 60, seed).save(path)
        replies.append(engine.chat([Image(path), "What is it?"], **OBSERVED))
    assert replies[0].logprobs == replies[2].logprobs != replies[1].logprobs
    assert replies[1].cached_tokens == 0 < replies[2].cached_tokens


def test_the_encoder_cache_levels_off(engine):
    encoded = engine._core.encoded
    encoded._capacity = 3 * 9 * 72 * 4
    for value in range(10):
        engine.chat([shade(value)], max_tokens=1)
    engine.chat(["Other words", shade(9)], max_tokens=1)
    assert (encoded.encodes, encoded.nbytes) == (10, encoded._capacity)


@pytest.mark.parametrize("tokens_read", [1, 5])
def test_closing_a_stream_frees_its_request(engine, tokens_read):
    stream = engine.stream([shade(1), "go on"], ignore_eos=True)
    for _ in range(tokens_read):
        next(stream)
    stream.close()
    assert is_idle(engine)
