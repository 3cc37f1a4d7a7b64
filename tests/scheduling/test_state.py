"""The plan, the pools and rollback follow what layers state, whatever the family."""

import pytest
import torch

from inlaid import Engine
from inlaid.config import EngineConfig
from inlaid.layers.decoder import Block, Decoder
from inlaid.layers.state import (
    ConvolutionSpec,
    CrossAttentionSpec,
    KeyValueSpec,
    RecurrentSpec,
    StateTotals,
)
from inlaid.models import Model
from inlaid.models.llama import Llama
from inlaid.ops import Heads, Rotation
from inlaid.prompt import Prompt
from inlaid.scheduling.scheduler import Scheduler
from inlaid.scheduling.sequence import Sequence
from tests import tiny
from tests.compare import OBSERVED, largest_gap, reference_table, table

HEADS = Heads(2, 8, "bf16")  # 2,048 bytes a page.


def test_totals_are_by_pool_and_for_the_fullest_stage():
    first = [KeyValueSpec(HEADS), KeyValueSpec(HEADS), CrossAttentionSpec(33), RecurrentSpec(7)]
    second = [KeyValueSpec(HEADS), KeyValueSpec(HEADS, window=40), ConvolutionSpec(10, 4)]
    totals = StateTotals.of([first, second])
    assert totals == (4096, 2048 + 120, 40, 32, 33, 28)
    assert totals.text_start == 64
    assert StateTotals.of([first]).rewind_unit == 1


@pytest.mark.parametrize(("unit", "kept"), [(1, 45), (32, 32)])
def test_a_failed_step_is_rolled_back_only_as_far_as_the_state_requires(unit, kept):
    scheduler = Scheduler(8, step_tokens=45, window=4, rewind_unit=unit)
    scheduler.add(sequence := Sequence(Prompt(list(range(100)))))
    scheduler.advance(*scheduler.schedule(()).chunks)
    scheduler.schedule(())
    scheduler.rewind(sequence)
    assert (sequence.computed, list(sequence.window_pages)) == (kept, [0, 1])


class Sharing(Block):
    """Attends to the first layer's keys and values, and keeps none of its own."""

    def __init__(self, weights, config, index):
        super().__init__(weights, config, index)
        self.state_specs = []

    def _attend(self, x, batch, cache):
        ops = self.ops
        q, k, v = ops.linear(x, self.qkv, norm=self.norm).split(self.widths, dim=1)
        scratch, metadata = ops.new_cache(self.heads, 32), batch.metadata
        ops.write_cache(q, k, v, scratch, metadata, rotation=Rotation(*batch.positional))
        return ops.attend(q, batch.caches[0], metadata, scale=self.scale)


class SharedKv(Llama):
    uses_torch = False

    def build(self, weights):
        def layer(weights, config, index):
            return (Sharing if index else Block)(weights, config, index)

        return Model(Decoder(weights.part("decoder"), self.config, layer=layer))


def test_a_layer_that_shares_keys_takes_no_memory(llama, monkeypatch):
    plain = EngineConfig(llama.folder, "fp32", "cpu", memory="1GiB").plan
    monkeypatch.setattr("inlaid.models.registry.family_of", lambda checkpoint: SharedKv)
    shared = EngineConfig(llama.folder, "fp32", "cpu", memory="1GiB").plan
    assert (shared.pages, 2 * shared.kv_cache) == (plain.pages, plain.kv_cache)

    prompt = tiny.token_ids(70)
    with Engine(llama.folder, precision="fp32", device="cpu") as engine:
        replies = [engine.generate(prompt, **OBSERVED) for _ in "ab"]
    first, second = (layer.self_attn for layer in llama.reference.model.layers)
    seen = {}
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        for name in ("k_proj", "v_proj"):
            own = getattr(first, name).forward
            patch.setattr(
                getattr(first, name), "forward", lambda x, n=name, f=own: seen.setdefault(n, f(x))
            )
            patch.setattr(getattr(second, name), "forward", lambda x, n=name: seen.pop(n))
        for reply in replies:
            assert largest_gap(table(reply), reference_table(llama.reference, reply, prompt)) < 2e-4
    assert replies[1].cached_tokens == 64
