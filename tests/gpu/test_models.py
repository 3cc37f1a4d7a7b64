"""Whole models on `cuda`, against the CPU: on a pretend device, and on a real one if it is here."""

from contextlib import nullcontext
from importlib import import_module

import numpy as np
import pytest
import torch

from inlaid import Audio, Engine, Image
from tests import families, tiny
from tests.compare import OBSERVED, largest_gap, table
from tests.driving import chat_request, run_together
from tests.families import gemma4, qwen3_5
from tests.families.whisper import babble

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GAP = 1e-4
DOWNLOAD = "ops/portable.py: return as_array(x.cpu())"


def family(name, folder):
    module = import_module(f"tests.families.{name}")
    module.write(folder)
    return module.media()


def on_both(folder, use, cuda=None):
    """What `use` gives on `cuda` and on the CPU. Waits are noted from the end of loading."""
    with Engine(folder, precision="fp32", device="cpu") as engine:
        expected = use(engine)
    with (
        cuda.watching() if cuda else nullcontext(),
        Engine(folder, precision="fp32", device="cuda") as engine,
    ):
        if cuda:
            cuda.waits.clear()
        return use(engine), expected


def assert_waits_only_for_results(cuda):
    assert cuda.waits
    others = [w for w in cuda.waits if w != DOWNLOAD]
    assert not set(others)


def chats(conversations, tokens):
    def use(engine):
        sampling = OBSERVED | {"max_tokens": tokens}
        requests = [chat_request(engine, asked, **sampling) for asked in conversations]
        return torch.cat([table(reply) for reply in run_together(engine, requests)[0]])

    return use


@pytest.mark.parametrize("name", ["ernie", "inkling", "qwen3_vl", "smolvlm"])
def test_a_family_answers_alike_and_never_waits(cuda, tmp_path, name):
    family(name, tmp_path)
    use = chats([[Image(tiny.picture(30, 24)), "Well?"]], tokens=2)
    assert largest_gap(*on_both(tmp_path, use, cuda)) < GAP
    assert_waits_only_for_results(cuda)


def test_a_family_with_ops_that_are_not_kernels_answers_alike(cuda, tmp_path):
    gemma4.write_with_experts(tmp_path)
    use = chats([[Image(tiny.picture(30, 24), max_pixels=600), "Well?"]], tokens=2)
    assert largest_gap(*on_both(tmp_path, use, cuda)) < GAP


def test_a_graph_follows_sequences_onto_new_pages(cuda, llama):
    def use(engine):
        return table(engine.generate(list(range(27)), **OBSERVED | {"max_tokens": 9}))

    assert largest_gap(*on_both(llama.folder, use, cuda)) < GAP
    assert [graph.replays for graph in cuda.graphs] == [5]
    assert_waits_only_for_results(cuda)


def test_a_graph_follows_recurrent_state_from_slot_to_slot(cuda, tmp_path):
    def use(engine):
        return table(engine.generate([1, 2, 3], **OBSERVED | {"max_tokens": 6}))

    qwen3_5.write_with_experts(tmp_path)
    assert largest_gap(*on_both(tmp_path, use, cuda)) < GAP
    assert [graph.replays for graph in cuda.graphs] == [2]
    assert_waits_only_for_results(cuda)


def vectors(engine):
    return engine.embed(["a cat", Image(tiny.picture(30, 24))])


def test_vectors_are_alike(cuda, siglip):
    assert np.allclose(*on_both(siglip.folder, vectors, cuda), atol=GAP)
    assert_waits_only_for_results(cuda)


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_the_torch_ops_never_mix_devices_but_do_wait(cuda, backend, tmp_path):
    family("inkling", tmp_path)
    assert largest_gap(*on_both(tmp_path, chats(["Well?"], tokens=2), cuda)) < GAP
    assert {wait.split(":")[0] for wait in cuda.waits if wait != DOWNLOAD} == {"ops/portable.py"}


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.ones(3).to(x.device),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: x.tolist(),
    ],
)
def test_the_pretend_device_notices(cuda, wait):
    with cuda.watching():
        x = torch.ones(3, device="cuda") * 2
        with pytest.raises(RuntimeError, match="mixes"):
            x + torch.ones(3)
        assert not cuda.waits
        wait(x)
    assert cuda.waits


@needs_a_gpu
@pytest.mark.parametrize("name", families.NAMES)
def test_a_family_on_a_gpu(tmp_path, name):
    use = chats([[*family(name, tmp_path), "Well?"], "Hello"], tokens=40)
    assert largest_gap(*on_both(tmp_path, use)) < GAP


@needs_a_gpu
def test_vectors_and_transcripts_on_a_gpu(siglip, whisper):
    def transcript(engine):
        return engine.transcribe(Audio(babble(1), sample_rate=16_000), language="en").text

    assert np.allclose(*on_both(siglip.folder, vectors), atol=GAP)
    ours, expected = on_both(whisper.folder, transcript)
    assert ours == expected
