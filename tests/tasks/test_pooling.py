"""Pooled prompts through the scheduler, held to a plain Llama that is read both ways."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from inlaid import Engine
from inlaid.models import Embedding
from inlaid.models.llama import Llama
from tests import driving, tiny

# Several share a beginning, and one is longer than a step.
PROMPTS = [tiny.token_ids(700)[:count] for count in (700, 1, 33, 100, 100, 64)]


class IdsEmbedding(Embedding):
    def __init__(self, pooling):
        self.pooling = pooling

    def prompt(self, prompts, parts, task, role):
        return prompts.from_raw(PROMPTS[int(parts[0])], [])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_sliced_cached_and_batched_equal_the_reference(llama, monkeypatch, pooling, causal):
    class Pooling(Llama):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.config = replace(self.config, causal=causal)
            self.embedding = IdsEmbedding(pooling)

    @torch.no_grad()
    def reference(ids):
        mask = None if causal else torch.zeros(1, 1, len(ids), len(ids))
        (rows,) = llama.reference.model(torch.tensor([ids]), attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize(rows[-1] if pooling == "last" else rows.mean(0), dim=0)

    monkeypatch.setattr("inlaid.models.registry.family_of", lambda checkpoint: Pooling)
    theirs = np.stack([reference(ids) for ids in PROMPTS])
    with Engine(llama.folder, precision="fp32", device="cpu") as engine:
        for _ in ("cold", "cached"):
            ours = engine.embed(map(str, range(len(PROMPTS))))
            np.testing.assert_allclose(ours, theirs, atol=2e-5)
        assert driving.is_idle(engine)
