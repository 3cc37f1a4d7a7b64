"""A family from another package, which uses the parts of the core that awkward models need."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from inlaid import Engine, Image
from inlaid.layers.decoder import Decoder
from inlaid.media import load_image
from inlaid.models import Model
from inlaid.models.llama import Llama, decoder_config
from inlaid.ops import Ops
from inlaid.prompt import Placeholder, Processor, Span, digest_of
from tests import tiny
from tests.compare import OBSERVED, largest_gap, table

WIDTH = tiny.TEXT["hidden_size"]
AXES = np.array([0, 1, 2, 1, 2, 0])
PAD = np.linspace(-1, 1, WIDTH, dtype=np.float32)[None]
GRID = np.stack(np.meshgrid([0], range(5), range(8), indexing="ij"), -1).reshape(-1, 3)


def rows_for(shade):
    """The second half is added after the first layer."""
    return np.random.default_rng(shade).standard_normal((len(GRID), 2 * WIDTH), np.float32)


class GridProcessor(Processor):
    def __init__(self):
        self.placeholders = {"image": Placeholder("<image>", tiny.IMAGE)}

    def expand(self, item):
        pixels = np.array(load_image(item))
        yield Span("image", digest_of(pixels), len(GRID), int(pixels[0, 0, 0]))

    def annotate(self, prompt):
        (span,) = prompt.spans
        before = np.arange(span.start)[:, None].repeat(3, 1)
        after = np.arange(len(prompt.token_ids) - span.end)[:, None].repeat(3, 1) + span.start + 8
        return replace(prompt, positions=np.concatenate([before, GRID + span.start, after]))


@dataclass
class ShadeEncoder:
    ops: Ops

    def working_bytes(self, tokens):
        return 0

    def __call__(self, shade):
        yield
        return self.ops.upload(rows_for(shade))


@dataclass(frozen=True)
class PaddedModel(Model):
    def embed_generated(self, rows):
        return self.ops.add(rows, self.ops.upload(PAD))


class Awkward(Llama):
    uses_torch = False

    def __init__(self, checkpoint, options):
        config = decoder_config(checkpoint.config, "llama")
        self.config = replace(config, positional=replace(config.positional, axes=AXES))
        self.processor = GridProcessor()

    def build(self, weights):
        decoder = Decoder(weights.part("decoder"), self.config)
        return PaddedModel(decoder, {"image": ShadeEncoder(weights.ops)})


@pytest.fixture
def folder(llama_copy, tmp_path, monkeypatch):
    package = tmp_path / "awkward-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: awkward\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[inlaid.families]\nawkward = {__name__}:Awkward\n")
    monkeypatch.syspath_prepend(tmp_path)
    tiny.write_json(llama_copy / "config.json", model_type="awkward")
    return llama_copy


@torch.no_grad()
def stepped_by_hand(model, before, after, answer, shade):
    inner, inlaid = model.model, slice(len(before), len(before) + len(GRID))
    x = inner.embed_tokens(torch.tensor([*before, *[0] * len(GRID), *after, *answer[:-1]]))
    x[inlaid], deep = torch.from_numpy(rows_for(shade)).chunk(2, dim=1)
    x[len(x) - len(answer) + 1 :] += torch.from_numpy(PAD)
    positions = torch.arange(len(x))[:, None].repeat(1, 3)
    positions[inlaid] = torch.from_numpy(GRID) + len(before)
    positions[inlaid.stop :] -= len(GRID) - 8
    angles = (positions[:, AXES] * inner.rotary_emb.inv_freq).repeat(1, 2)[None]
    mask = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
    for index, layer in enumerate(inner.layers):
        x = layer(x[None], attention_mask=mask, position_embeddings=(angles.cos(), angles.sin()))[0]
        if index == 0:
            x[inlaid] += deep
    return model.lm_head(inner.norm(x))[-len(answer) :].log_softmax(-1)


@pytest.mark.parametrize("step_tokens", [512, 7, 1])
def test_three_axes_deepstack_and_a_decode_hook(llama, folder, backend, step_tokens):
    before, after = tiny.token_ids(11, 1), tiny.token_ids(20, 2)
    picture = Image(np.full((2, 2, 3), 9, np.uint8))
    with Engine(folder, precision="fp32", device="cpu") as engine:
        engine._core.scheduler.step_tokens = step_tokens
        replies = [
            engine.generate([*before, tiny.IMAGE, *after], [picture], **OBSERVED) for _ in "ab"
        ]
    assert replies[1].cached_tokens == 64
    for reply in replies:
        expected = stepped_by_hand(llama.reference, before, after, reply.token_ids, 9)
        assert largest_gap(table(reply), expected) < 2e-4


def test_a_decoder_that_makes_its_own_logits_does_so_in_every_step(
    llama, llama_copy, backend, monkeypatch
):
    class Sharpened(Decoder):
        def __call__(self, batch):
            return self.ops.scale(super().__call__(batch), 2)

    monkeypatch.setattr(Llama, "build", lambda self, w: Model(Sharpened(w, self.config), {}))
    prompt = tiny.token_ids(11, 1)
    with Engine(llama_copy, precision="fp32", device="cpu") as engine:
        reply = engine.generate(prompt, **OBSERVED)
    with torch.no_grad():
        logits = llama.reference(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0]
    assert len(reply.token_ids) > 1
    assert largest_gap(table(reply), (2 * logits[len(prompt) - 1 :]).log_softmax(-1)) < 2e-4
