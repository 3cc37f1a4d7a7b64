"""An outside family that computes with torch, and sizes its layers' state by the old attributes."""

from dataclasses import replace

import pytest
import torch

from inlaid import Engine
from inlaid.layers.decoder import Block, Decoder
from inlaid.layers.rotary import Rotary, geometric_frequencies
from inlaid.models import Model
from inlaid.models.llama import Llama
from tests import tiny
from tests.compare import OBSERVED, largest_gap, table

WIDTH, TAPS = tiny.TEXT["hidden_size"], 3
FILTER = torch.linspace(-0.3, 0.4, TAPS * WIDTH).view(TAPS, WIDTH)


class Smoothed(Block):
    """A convolution before the block, times the layer's first norm."""

    def __init__(self, weights, config, index):
        super().__init__(weights, config, index)
        halved = weights.source("input_layernorm.weight", WIDTH).changed(lambda x: x.float() / 2)
        self.filter = FILTER.to(weights.keep(halved).device) * weights.keep(halved)
        self.window = max(self.window, TAPS)
        self.window_page_bytes += 4 * (TAPS - 1) * WIDTH

    def new_cache(self, pages, window_pages):
        return super().new_cache(pages, window_pages), self.ops.new_state(window_pages, TAPS, WIDTH)

    def __call__(self, x, batch, cache):
        assert batch.modalities is None
        smooth = self.ops.convolve(x, self.filter, cache[1], batch.window_layout)
        return super().__call__(smooth, batch, cache[0])

    def conclude(self, x, batch, cache):
        return batch.wanted(self(x, batch, cache))


class Doubling(Decoder):
    def embed(self, token_ids):
        return 2 * self.embeddings[token_ids.long()].float()


class Outside(Llama):
    def build(self, weights):
        rotary = Rotary(geometric_frequencies(12, 10_000.0))
        config = replace(self.config, positional=lambda positions: rotary(positions.float()))
        return Model(Doubling(weights.part("decoder"), config, layer=Smoothed))


@torch.no_grad()
def stepped_by_hand(model, token_ids):
    inner = model.model
    x = 2 * inner.embed_tokens(torch.tensor(token_ids))
    turns = inner.rotary_emb(x[None], torch.arange(len(x))[None])
    mask = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
    for layer in inner.layers:
        past = torch.nn.functional.pad(x, (0, 0, TAPS - 1, 0)).unfold(0, TAPS, 1)
        x = x + (past * (FILTER * layer.input_layernorm.weight / 2).T).sum(2)
        x = layer(x[None], attention_mask=mask, position_embeddings=turns)[0]
    return model.lm_head(inner.norm(x)).log_softmax(-1)


@pytest.mark.usefixtures("backend")
def test_it_runs_unchanged(llama, monkeypatch):
    monkeypatch.setattr("inlaid.models.registry.family_of", lambda checkpoint: Outside)
    prompt = tiny.token_ids(70)
    with Engine(llama.folder, precision="fp32", device="cpu") as engine:
        replies = [engine.generate(prompt, **OBSERVED) for _ in "ab"]
    assert replies[1].cached_tokens == 64
    for reply in replies:
        expected = stepped_by_hand(llama.reference, prompt + reply.token_ids[:-1])[69:]
        assert largest_gap(table(reply), expected) < 2e-4
