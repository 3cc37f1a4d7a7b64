"""Qwen3.5's draft head: what it guesses, when it runs, and that it changes no answer."""

import json
import math
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from inlaid import Engine
from inlaid.config import EngineConfig
from inlaid.drafts import Drafter, HeadGuesses
from inlaid.execution import drafting
from inlaid.execution.drafting import DraftRunner
from inlaid.scheduling.speculation import HeadCost
from tests import tiny
from tests.driving import is_idle, run_together
from tests.execution.test_speculation import Oracle
from tests.families import qwen3_5
from tests.models.test_hybrids import OBSERVED, WRITERS, request_for, with_media

EXACT = {"precision": "fp32", "device": "cpu"}
SAMPLING = {"max_tokens": 40, "temperature": 1.5, "seed": 1}


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe", "qwen3_5_text"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    reference = WRITERS[request.param](folder)
    head = qwen3_5.add_draft_head(folder, reference)
    return SimpleNamespace(name=request.param, folder=folder, reference=reference, head=head)


@pytest.fixture
def guessed(monkeypatch):
    """Has the head run as often as it can. By sequence: the tokens known, and the guesses."""
    seen, guess = defaultdict(list), DraftRunner.guess

    def noting(*arguments):
        for sequence, tokens in (guesses := guess(*arguments)).items():
            seen[sequence].append((len(sequence.token_ids), tokens))
        return guesses

    monkeypatch.setattr(DraftRunner, "guess", noting)
    monkeypatch.setattr(HeadCost, "depth", lambda _, heads, *more: 3 if heads else 0)
    monkeypatch.setattr(Drafter, "wants_head", True)
    monkeypatch.setattr(drafting, "COMMON_PART", 1)
    return seen


@torch.no_grad()
def shortfalls(model, token_ids, inputs, guessed, choices=None):
    """For each guess, how far the reference head's logit for it lies below its best."""
    decoder, seen = model.reference.get_decoder(), {}

    def note(_, args, options):
        seen.update(embeddings=args[0], rotation=options["position_embeddings"])

    whole = torch.tensor([token_ids + [0] * 3])
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        inputs[name] = torch.nn.functional.pad(
            inputs[name], (0, whole.shape[1] - inputs[name].shape[1])
        )
    with decoder.layers[0].register_forward_pre_hook(note, with_kwargs=True):
        given = inputs | {"input_ids": whole, "attention_mask": None}
        all_states = model.reference.model(**given).last_hidden_state
    for known, tokens in guessed:
        states, embeddings = all_states[:, : known - 1], seen["embeddings"][:, 1:known]
        for token in tokens:
            rotation = [table[:, : states.shape[1]] for table in seen["rotation"]]
            last = model.head(states, embeddings, rotation)[:, -1:]
            logits = model.reference.lm_head(last)[0, 0, :choices]
            yield float(logits.max() - logits[token])
            states = torch.cat([states, last], 1)
            embeddings = torch.cat([embeddings, decoder.embed_tokens(torch.tensor([[token]]))], 1)


def test_it_guesses_as_the_reference_and_changes_no_bit(model, guessed):
    text, media, inputs = with_media(model)
    prompts = [(text, media), (tiny.token_ids(600), ()), ([7], ())]
    with Engine(model.folder, **EXACT, speculate=False) as engine:
        expected = [engine.generate(*prompt, **OBSERVED | SAMPLING) for prompt in prompts]
    assert not guessed
    with Engine(model.folder, **EXACT) as engine:
        requests = [request_for(engine, *prompt, **SAMPLING) for prompt in prompts]
        requests[0].sequence.drafter = Drafter([Oracle(expected[0].token_ids, errors=0.3)], 40)
        replies, _ = run_together(engine, requests)
        assert is_idle(engine)
    assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in expected]
    assert 0 < replies[0].accepted < replies[0].drafted
    for request, given in zip(requests, [inputs, {}, {}], strict=True):
        sequence = request.sequence
        assert max(shortfalls(model, sequence.token_ids, given, guessed[sequence])) < 0.002


def test_a_prompt_that_ended_at_once_leaves_the_heads_keys_for_the_next(model, guessed):
    prompt = tiny.token_ids(100)
    with Engine(model.folder, **EXACT) as engine:
        engine.generate(prompt, max_tokens=1)
        reply = engine.generate(prompt, **OBSERVED)
    assert reply.cached_tokens
    assert reply.drafted
    ((sequence, guesses),) = guessed.items()
    assert max(shortfalls(model, sequence.token_ids, {}, guesses)) < 0.002


def test_it_guesses_only_common_tokens_while_the_answer_has_those(model, guessed, monkeypatch):
    monkeypatch.setattr(drafting, "COMMON_PART", 0.25)
    with Engine(model.folder, **EXACT) as engine:
        for favoured in (range(10, 70), range(100, 160)):
            engine.generate([7], **OBSERVED | {"logit_bias": dict.fromkeys(favoured, 100)})
    (sequence, common), (_, others) = guessed.items()
    count = math.ceil(tiny.VOCAB / 4)
    assert max(shortfalls(model, sequence.token_ids, {}, common, count)) < 0.002
    assert any(token >= count for _, tokens in others for token in tokens)


def test_a_head_that_fails_harms_no_answer(model, guessed, monkeypatch, caplog):
    with Engine(model.folder, **EXACT) as engine:
        expected = engine.generate([7], **OBSERVED).logprobs
        monkeypatch.setattr(DraftRunner, "_run", None)
        assert engine.generate([7], **OBSERVED).logprobs == expected
    assert "the draft head failed" in caplog.text


def test_it_takes_no_memory_without_drafts_and_may_be_missing(tmp_path):
    qwen3_5.write(tmp_path)
    plain = EngineConfig(tmp_path, device="cpu")
    config = json.loads((path := tmp_path / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    path.write_text(json.dumps(config))
    with_head = EngineConfig(tmp_path, device="cpu")
    assert with_head.plan.weights > plain.plan.weights
    assert with_head.spec.state.page_bytes == 2 * plain.spec.state.page_bytes
    assert EngineConfig(tmp_path, device="cpu", speculate=False).plan.weights == plain.plan.weights
    with Engine(tmp_path, device="cpu") as engine:  # As transformers saves a fine-tune.
        assert engine.generate([7], max_tokens=3, ignore_eos=True).finish_reason == "length"


def runs_in_1000_tokens(is_right, sequences=1):
    head, cost, runs = HeadGuesses(), HeadCost(), 0
    for _ in range(1000):
        if depth := cost.depth([head] * sequences, sequences, ratio=0.1):
            head.offer([1] * depth)
        head.follow(int(is_right))
        runs += bool(depth)
    return runs


def test_it_runs_only_while_it_pays():
    assert runs_in_1000_tokens(is_right=True) == 1000
    assert 0 < runs_in_1000_tokens(is_right=False) < 100
    assert runs_in_1000_tokens(is_right=True, sequences=32) == 0


def test_it_gives_way_to_a_surer_source():
    assert Drafter([], 9).wants_head
    assert not Drafter([Oracle([1, 2], errors=0)], 9).wants_head
    assert not Drafter([], 1).wants_head
