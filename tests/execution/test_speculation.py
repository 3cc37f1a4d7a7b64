"""Whatever is drafted, an answer is the same to the bit as without drafts."""

import json
import random
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import safetensors.torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inlaid import Engine
from inlaid.drafts import Drafter
from inlaid.errors import InputError
from inlaid.prompt import read_tools
from inlaid.scheduling.pages import PagePool
from inlaid.tasks.chat import prepare_chat
from inlaid.tasks.generation import Request
from tests import families, tiny
from tests.driving import chat_request, is_idle, paused, run_together
from tests.execution.forked import ForkedWorkers

SCHEMA = {
    "type": "object",
    "properties": {"a_rather_long_name": {"type": "boolean"}, "and_another": {"type": "integer"}},
    "required": ["a_rather_long_name", "and_another"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "look_it_up", "parameters": SCHEMA}}
WORDS = "The quick brown fox jumps over the lazy dog, and then it goes home for a long sleep."


class Oracle:
    """Knows the answer, and is sure of itself, but puts in a wrong token now and then."""

    def __init__(self, answer, errors, seed=0, wrong=lambda token: (token + 1) % 256):
        self._answer, self._errors, self._random = list(answer), errors, random.Random(seed)
        self._wrong = wrong

    def follow(self, token):
        del self._answer[:1]

    def guesses(self):
        for token in [*self._answer, *[0] * 20][: self._random.randint(1, 20)]:
            yield self._wrong(token) if self._random.random() < self._errors else token, 1.0


def with_oracle(request, answer, *arguments, **options):
    oracle = Oracle(answer.token_ids, *arguments, **options)
    request.sequence.drafter = Drafter([oracle], request._max_tokens)
    return request


def essence(reply):
    calls = [call["function"] for call in reply.tool_calls]
    return reply.token_ids, reply.text, reply.logprobs, reply.finish_reason, calls


@pytest.fixture(scope="module", params=families.NAMES)
def pair(request, tmp_path_factory):
    """Two engines of one family, of which one drafts."""
    module, folder = import_module(f"tests.families.{request.param}"), tmp_path_factory.mktemp("f")
    module.write(folder)
    options = {"precision": "int8", "device": "cpu", "threads": 1}
    with Engine(folder, speculate=False, **options) as plain, Engine(folder, **options) as drafting:
        yield SimpleNamespace(plain=plain, drafting=drafting, media=module.media())


SAMPLING = st.fixed_dictionaries(
    {"max_tokens": st.integers(2, 70), "top_logprobs": st.just(3), "seed": st.integers(0, 9)},
    optional={
        "temperature": st.just(1.0),
        "top_p": st.just(0.8),
        "repetition_penalty": st.just(1.3),
        "frequency_penalty": st.just(0.5),
        "min_tokens": st.just(2),
        "stop": st.just(["e", "7", "ot"]),
        "schema": st.just(SCHEMA),
    },
)
# The length of the text, whether media come with it, the keywords, and how often drafts are wrong.
ASKED = st.tuples(st.integers(1, 60), st.booleans(), SAMPLING, st.sampled_from([0, 0.1, 0.4, None]))


@settings(max_examples=12)
@given(st.lists(ASKED, min_size=1, max_size=4), st.integers(2, 30))
def test_any_drafts_in_any_batch_change_nothing(pair, asked, preempted_at):
    plain, drafting = pair.plain, pair.drafting
    scheduler, requests, expected = drafting._core.scheduler, [], []
    for seed, (length, has_media, sampling, errors) in enumerate(asked):
        conversation = [*pair.media[:has_media], WORDS[:length]] if pair.media else WORDS[:length]
        expected.append(answer := plain.chat(conversation, **sampling))
        request = chat_request(drafting, conversation, **sampling, prediction=answer.text)
        requests.append(request if errors is None else with_oracle(request, answer, errors, seed))

    victim, take = requests[0].sequence, requests[0].step

    def take_and_crowd(sampled):
        if victim.generated == preempted_at:
            drafting._core._inbox.put(
                lambda: victim in scheduler.running and scheduler.preempt(victim)
            )
        return take(sampled)

    requests[0].step = take_and_crowd
    replies, _ = run_together(drafting, requests)
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert all(0 <= reply.accepted <= reply.drafted for reply in replies)
    assert is_idle(drafting)


def test_pages_written_beside_rejected_drafts_serve_the_next_turn(pair):
    sampling = {"max_tokens": 100, "ignore_eos": True, "temperature": 1.0, "seed": 3}
    request = chat_request(pair.drafting, "Go on", **sampling)
    answer = pair.plain.chat("Go on", **sampling)
    (reply,), _ = run_together(pair.drafting, [with_oracle(request, answer, 0.15)])
    assert reply.drafted > reply.accepted > 20

    whole, following = request.sequence.token_ids, []
    for engine in (pair.plain, pair.drafting):
        following.append(request := chat_request(engine, "Go on", max_tokens=4, top_logprobs=3))
        request.sequence.token_ids[:] = whole
    (first,), (second,) = (
        run_together(engine, [request])[0]
        for engine, request in zip((pair.plain, pair.drafting), following, strict=True)
    )
    assert essence(first) == essence(second)
    assert second.cached_tokens >= (len(whole) - 1) // 32 * 32


@pytest.fixture(scope="module")
def engines(llama):
    with (
        Engine(llama.folder, device="cpu", speculate=False) as plain,
        Engine(llama.folder, device="cpu") as drafting,
    ):
        drafting._core.scheduler.row_cost.observe = lambda *_: None  # No count depends on a clock.
        yield plain, drafting


def test_a_schema_drafts_what_it_forces(engines):
    plain, drafting = (e.chat("hi", schema=SCHEMA, max_tokens=60, top_logprobs=2) for e in engines)
    assert essence(drafting) == essence(plain)
    assert (plain.drafted, plain.accepted) == (0, 0)
    assert drafting.accepted >= len("a_rather_long_name" + "and_another") - 6


def test_a_required_call_is_drafted(engines):
    tools, sampling = read_tools([TOOL], "required"), {"max_tokens": 150, "logit_bias": {92: 50}}
    plain, drafting = (
        run_together(e, [Request(prepare_chat(e._service, "hi", tools, None, sampling))])[0][0]
        for e in engines
    )
    assert essence(drafting) == essence(plain)
    assert json.loads(drafting.tool_calls[0]["function"]["arguments"]).keys() == {
        *SCHEMA["required"]
    }
    assert drafting.accepted > 30


# Only capital letters, each of which is one token, so that an answer's text gives back its tokens.
LETTERS = {
    "max_tokens": 90,
    "temperature": 3.0,
    "seed": 1,
    "logit_bias": dict.fromkeys(range(32, 58), 99),
}


def test_a_prediction_is_followed_past_edits_and_streams_the_same(engines):
    plain, drafting = engines
    deltas = list(plain.stream("hi", **LETTERS))
    text = deltas[-1].reply.text
    edited = text[:20] + "!" + text[21:40] + "an insertion" + text[40:60] + text[66:]
    drafted = list(drafting.stream("hi", prediction=edited, **LETTERS))
    assert [replace(d, reply=None) for d in drafted] == [replace(d, reply=None) for d in deltas]
    assert drafted[-1].reply.accepted > 30


def test_one_request_is_never_anothers_draft(engines):
    _, drafting = engines
    text = drafting.chat("hi", **LETTERS).text
    requests = [chat_request(drafting, "hi", prediction=p, **LETTERS) for p in (text, None)]
    predicted, other = run_together(drafting, requests)[0]
    assert predicted.accepted > 45
    assert other.accepted < 5


def test_drafts_take_no_page_that_another_needs(llama, engines):
    answer = engines[0].chat("hi", **LETTERS)
    with Engine(llama.folder, device="cpu") as engine:
        with paused(engine._core) as core:
            core.scheduler.pool = PagePool(5)
        requests = [with_oracle(chat_request(engine, "hi", **LETTERS), answer, 0.1) for _ in "abc"]
        assert [essence(r) for r in run_together(engine, requests)[0]] == [essence(answer)] * 3
        assert core.scheduler.preemptions
        assert is_idle(engine)


def test_a_drafted_token_that_overflows_does_not_end_the_answer(llama_copy, engines):
    tensors = safetensors.torch.load_file(path := llama_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][300] = float("inf")
    safetensors.torch.save_file(tensors, path)
    with Engine(llama_copy, device="cpu", precision="fp32") as engine:
        answer, request = engine.chat("hi", **LETTERS), chat_request(engine, "hi", **LETTERS)
        (reply,), _ = run_together(engine, [with_oracle(request, answer, 0.2, wrong=lambda _: 300)])
    assert essence(reply) == essence(answer)


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), (1, 2)])
def test_several_processes(llama, monkeypatch, ranks, stages):
    monkeypatch.setattr("inlaid.execution.parallel.group.LocalWorkers", ForkedWorkers)
    sampling = LETTERS | {"max_tokens": 40, "top_logprobs": 3}
    with Engine(llama.folder, device="cpu", tensor_parallel=ranks, pipeline_parallel=stages) as e:
        undrafted = chat_request(e, "hi", **sampling)
        undrafted.sequence.drafter = None
        (answer,), _ = run_together(e, [undrafted])
        (reply,), _ = run_together(e, [with_oracle(chat_request(e, "hi", **sampling), answer, 0.2)])
    assert essence(reply) == essence(answer)
    assert reply.drafted > reply.accepted > 0


def test_torch_never_drafts_since_its_sums_vary_with_the_batch(llama, monkeypatch):
    monkeypatch.setenv("INLAID_ISA", "torch")
    with Engine(llama.folder, device="cpu") as engine:
        assert engine.chat("hi", schema=SCHEMA, prediction="{", max_tokens=9).drafted == 0


@pytest.mark.parametrize("prediction", [5, ["a"], b"a", "a" * 1_000_001], ids=type)
def test_a_bad_prediction_is_refused(engines, prediction):
    with pytest.raises(InputError, match="prediction must be text of up to 1,000,000"):
        engines[1].chat("hi", prediction=prediction)


def test_any_text_may_be_a_prediction(engines):
    plain, drafting = engines
    for prediction in ("", "\ud800\0", "".join(tiny.SPECIAL), "A" * 50_000):
        reply = drafting.chat("hi", prediction=prediction, **LETTERS)
        assert essence(reply) == essence(plain.chat("hi", **LETTERS))
