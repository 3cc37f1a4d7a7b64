"""Qwen3.5, Gemma 4 and the Qwen models with experts, against transformers, in all that the engine
does with a sequence's state."""

import mmap
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from inlaid import Audio, Engine, Image, Video
from inlaid.drafts import Drafter
from inlaid.tasks.chat import prepare_completion
from inlaid.tasks.generation import Request
from tests import compare, tiny
from tests.compare import largest_gap, reference_table, table
from tests.driving import is_idle, paused, run_together
from tests.families import gemma4, qwen3_5, qwen3_vl

BOUND = 0.002
# transformers would take a placeholder in an answer for media.
OBSERVED = compare.OBSERVED | {"logit_bias": dict.fromkeys(range(tiny.START, tiny.VOCAB), -100)}
QWEN_EXPERTS = qwen3_5.EXPERTS | {"mlp_only_layers": [1]}
WRITERS = {
    "qwen3_5": qwen3_5.write,
    "qwen3_5_moe": qwen3_5.write_with_experts,
    "qwen3_5_text": qwen3_5.write_text,
    "qwen3_moe": partial(tiny.text_model, kind="qwen3_moe", norm_topk_prob=True, **QWEN_EXPERTS),
    "qwen3_vl_moe": partial(qwen3_vl.write_with_experts, **QWEN_EXPERTS),
    "gemma4_small": gemma4.write,
    "gemma4_dense": partial(gemma4.write, text=gemma4.LARGE, tokens=560),
    "gemma4_experts": gemma4.write_with_experts,
}
# Pictures at any size. Frames at one that needs no resizing, which torchvision would do.
PICTURES = [tiny.picture(200, 90, 1), tiny.picture(31, 50, 2)]
SOUND = gemma4.sound(20_011)


@pytest.fixture(scope="module", params=WRITERS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return SimpleNamespace(
        name=request.param, folder=folder, reference=WRITERS[request.param](folder)
    )


@pytest.fixture
def engine(model):
    with Engine(model.folder, precision="fp32", device="cpu") as engine:
        yield engine
        assert is_idle(engine)


def with_media(model, question=" So?"):
    """A prompt with every kind of media that the model takes; and transformers' inputs for it."""
    if model.name.startswith("gemma4"):
        frames = [tiny.picture(60, 42, seed) for seed in (3, 4)]
        processor = gemma4.processor(560 if model.name == "gemma4_dense" else 70)
        image, video = "<|image|>", "<|video|>"
    elif hasattr(model.reference.config, "vision_config"):
        frames = [tiny.picture(48, 36, seed) for seed in (3, 4, 5)]
        processor = qwen3_vl.processor()
        image, video = (
            qwen3_vl.START + own + qwen3_vl.END for own in (qwen3_vl.IMAGE, qwen3_vl.VIDEO)
        )
    else:
        text = "See the " * 20 + question
        return text, [], {"input_ids": tiny.tokenizer().encode(text)}
    text, sounds = f"See {image} and {video}, then {image}", {}
    media = [Image(PICTURES[0]), Video(frames), Image(PICTURES[1])]
    if model.name == "gemma4_small":
        text, sounds = text + "<|audio|>", {"audio": [SOUND]}
        media.append(Audio(SOUND, sample_rate=16_000))
    metadata = [VideoMetadata(total_num_frames=len(frames), fps=1)]
    videos = {"videos": [np.stack(frames)], "video_metadata": metadata}
    inputs = processor(
        text=text + question, images=PICTURES, **videos, **sounds, return_tensors="pt"
    )
    return text + question, media, dict(inputs)


def gap(model, reply, inputs):
    return largest_gap(table(reply), reference_table(model.reference, reply, **inputs))


def request_for(engine, prompt, media=(), **sampling):
    return Request(prepare_completion(engine._service, prompt, media, None, OBSERVED | sampling))


def test_media_and_a_long_text_give_transformers_answers(backend, model, engine):
    text, media, inputs = with_media(model)
    assert (
        engine._service.prompts.from_raw(text, media).token_ids
        == np.ravel(inputs["input_ids"]).tolist()
    )
    assert gap(model, engine.generate(text, media, **OBSERVED), inputs) < BOUND
    long = tiny.token_ids(700)
    assert gap(model, engine.generate(long, **OBSERVED), {"input_ids": long}) < BOUND


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_bits_are_the_same_in_a_batch(model, precision):
    text, media, _ = with_media(model)
    prompts = [(tiny.token_ids(n, seed=n), ()) for n in (600, 1, 3, 70)]
    prompts += [(text, media), ("Again. " + text, media)]
    with Engine(model.folder, precision=precision, device="cpu") as engine:
        together, _ = run_together(engine, [request_for(engine, *prompt) for prompt in prompts])
    with Engine(model.folder, precision=precision, device="cpu", speculate=False) as engine:
        alone = [engine.generate(*prompt, **OBSERVED) for prompt in prompts]
    assert [reply.logprobs for reply in together] == [reply.logprobs for reply in alone]


def test_a_second_turn_and_another_question_reuse_the_media(model, engine):
    question = " What do you make of all this? Think it through, and be brief."
    text, media, inputs = with_media(model, question)
    first = engine.generate(text, media, **OBSERVED)
    media_end = first.prompt_tokens - len(tiny.tokenizer().encode(question))
    # As where a template leaves the opening of thinking out of the history.
    for later, shared in (
        (question[:-3] + " Yes. And then?", first.prompt_tokens - 8),
        ("!", media_end - 1),
    ):
        text, media, inputs = with_media(model, later)
        reply = engine.generate(text, media, **OBSERVED)
        assert reply.cached_tokens > shared - 32 or not media
        assert gap(model, reply, inputs) < BOUND


def test_an_answer_is_reused_and_a_fork_is_remembered(model, engine):
    start = tiny.token_ids(100)
    first = engine.generate(start, **OBSERVED | {"max_tokens": 70})
    whole = start + first.token_ids + [5, 6]
    reply = engine.generate(whole, **OBSERVED)
    assert reply.cached_tokens == 160
    assert gap(model, reply, {"input_ids": whole}) < BOUND

    forks = [start[:40] + tiny.token_ids(60, seed) for seed in (1, 2)]
    replies = [engine.generate(prompt, **OBSERVED) for prompt in forks]
    assert replies[1].cached_tokens == 32
    assert gap(model, replies[1], {"input_ids": forks[1]}) < BOUND


@pytest.mark.parametrize("setback", ["preemption", "failed step"])
def test_a_setback_changes_no_bit(model, engine, monkeypatch, setback):
    text, media, _ = with_media(model)
    prompts, sampling = [(text, media), (tiny.token_ids(50), ())], {"max_tokens": 40}
    with Engine(model.folder, precision="fp32", device="cpu") as other:
        expected = [other.generate(*prompt, **OBSERVED | sampling).logprobs for prompt in prompts]

    core, steps = engine._core, iter(range(1000))
    run, schedule = core._runner.run, core.scheduler.schedule

    def failing(chunks):
        outputs = run(chunks)
        may_be_retried = len(chunks) > 1 or chunks[0].sequence.draft
        if may_be_retried and next(steps) % 3 == 0:
            raise MemoryError
        return outputs

    def preempting(encoded):
        for sequence in [*core.scheduler.running]:
            if sequence.generated >= 9 and not sequence.preempted:
                core.scheduler.preempt(sequence)
        return schedule(encoded)

    with paused(core):
        if setback == "preemption":
            monkeypatch.setattr(core.scheduler, "schedule", preempting)
        else:
            monkeypatch.setattr(core._runner, "run", failing)
    requests = [request_for(engine, *prompt, **sampling) for prompt in prompts]
    replies, _ = run_together(engine, requests)
    assert core.scheduler.preemptions + core.retried_steps > 0
    assert [reply.logprobs for reply in replies] == expected


def test_drafts_that_are_cut_anywhere_change_no_bit(model, engine):
    prompt, sampling = tiny.token_ids(45), {"max_tokens": 60, "temperature": 1.5, "seed": 1}
    with Engine(model.folder, precision="fp32", device="cpu", speculate=False) as plain:
        expected = plain.generate(prompt, **OBSERVED | sampling)

    class Spoiled:
        """Guesses the answer, but for every seventh token."""

        at = 0

        def follow(self, token):
            self.at += 1

        def guesses(self):
            rest = list(enumerate(expected.token_ids))[self.at :]
            return ((token + (i % 7 == 6), 1.0) for i, token in rest)

    request = request_for(engine, prompt, **sampling)
    request.sequence.drafter = Drafter([Spoiled()], 60)
    (reply,), _ = run_together(engine, [request])
    assert 0 < reply.accepted < reply.drafted
    assert reply.logprobs == expected.logprobs


def test_experts_load_in_every_layout(tmp_path):
    WRITERS["qwen3_vl_moe"](tmp_path)
    stored = load_file(path := tmp_path / "model.safetensors", backend="pread")
    packed = {name: stored.pop(name) for name in [*stored] if ".experts." in name}
    if next(x for name, x in packed.items() if "down" in name).shape[1] != tiny.TEXT["hidden_size"]:
        packed = {name: x.mT for name, x in packed.items()}
    apart = {
        f"{name.rpartition('.')[0]}.{expert}.{kind}_proj.weight": rows
        for name, x in packed.items()
        for expert, both in enumerate(x)
        for kind, rows in (
            [("down", both)] if "down" in name else zip(("gate", "up"), both.chunk(2), strict=True)
        )
    }
    answers = []
    for experts in packed, {name: x.mT for name, x in packed.items()}, apart:
        save_file(stored | {name: x.contiguous().clone() for name, x in experts.items()}, path)
        with Engine(tmp_path, device="cpu") as engine:
            answers.append(engine.generate(tiny.token_ids(20), **OBSERVED).logprobs)
    assert answers[0] == answers[1] == answers[2]


def test_gemma_hears_past_thirty_seconds_and_keeps_shared_keys_and_its_table_out_of_memory(
    tmp_path,
):
    reference = gemma4.write(tmp_path)
    sound = gemma4.sound(31 * 16_000)
    clips = {"audio": [sound[:480_000], sound[480_000:]]}
    inputs = gemma4.processor()(text="<|audio|><|audio|>", **clips, return_tensors="pt")
    with Engine(tmp_path, precision="fp32", device="cpu") as engine:
        reply = engine.generate("<|audio|>", Audio(sound, sample_rate=16_000), **OBSERVED)
        assert gap(SimpleNamespace(reference=reference), reply, dict(inputs)) < BOUND
        caches = engine._core._runner._executor._caches
        assert [index for index, cache in caches.items() if cache] == [0, 1, 2, 3]
        assert isinstance(engine._core._runner._model.decoder._inputs.base, mmap.mmap)
