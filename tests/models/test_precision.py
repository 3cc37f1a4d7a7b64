"""The precisions of the KV cache and of the head, as an engine's user meets them."""

import pytest
import safetensors.torch
import torch

from inlaid import Engine
from inlaid.config import EngineConfig
from inlaid.errors import InputError
from inlaid.ops import PAGE_TOKENS
from tests import tiny
from tests.compare import OBSERVED, mean_kl, reference_table, table


def test_a_finer_cache_comes_closer_to_the_reference(llama):
    prompt, gaps = tiny.token_ids(300), []
    for cache in ("fp32", "int16", "bf16", "int8"):
        with Engine(llama.folder, precision="fp32", kv_precision=cache, device="cpu") as engine:
            reply = engine.generate(prompt, **OBSERVED)
        ours, theirs = table(reply), reference_table(llama.reference, reply, prompt)
        assert mean_kl(ours, theirs) < 1e-3
        gaps.append(float((ours - theirs).norm()))
    assert gaps[0] < gaps[1] < min(gaps[2:])


@pytest.mark.parametrize(
    ("cache", "head_bytes"), [("int8", 12 + 4), ("int16", 24 + 4), ("bf16", 24)]
)
def test_the_plan_counts_the_cache_at_its_precision(llama, cache, head_bytes):
    """Two layers have two heads of 12 channels, for keys and for values."""
    plan = EngineConfig(llama.folder, device="cpu", kv_precision=cache).plan
    assert plan.kv_cache == plan.pages * PAGE_TOKENS * 8 * head_bytes


@pytest.mark.parametrize(("isa", "cache"), [("", "int4"), ("", None), ("torch", "int8")])
def test_a_cache_that_the_back_end_lacks_is_refused(llama, monkeypatch, isa, cache):
    monkeypatch.setenv("INLAID_ISA", isa)
    with pytest.raises(InputError, match="kv_precision must be auto, bf16, fp32"):
        Engine(llama.folder, device="cpu", kv_precision=cache)


def test_int16_is_refused_without_the_kernels(llama, monkeypatch):
    monkeypatch.setenv("INLAID_ISA", "torch")
    with pytest.raises(InputError, match="int16 needs the CPU's kernels"):
        Engine(llama.folder, device="cpu", precision="int16")


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("stored", ["none", "a copy", "another"])
def test_a_tied_head_is_rescored_from_the_right_rows(tmp_path, precision, stored):
    """A checkpoint may store its head although the config ties it, and that tensor counts."""
    tiny.text_model(tmp_path, tie_word_embeddings=True)
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    rows = tensors["model.embed_tokens.weight"]
    if stored != "none":
        rows = tensors["lm_head.weight"] = rows.flip(0) if stored == "another" else rows.clone()
        safetensors.torch.save_file(tensors, file)
    decoder = EngineConfig(tmp_path, precision, "cpu").load().decoder

    if stored == "another":  # The memory plan has no room for a second table.
        assert (decoder.head.precision, decoder.exact_head) == ("int8", None)
        return
    kept, embeddings = map(decoder.ops.download, (decoder.exact_head.table, decoder.embeddings))
    assert decoder.head.precision == precision
    assert torch.equal(torch.tensor(kept.astype("float32")), rows.bfloat16().float())
    assert kept.ctypes.data == embeddings.ctypes.data


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_narrow_granite_keeps_its_early_layers_in_16_bits(tmp_path, precision):
    tiny.text_model(tmp_path, "granitemoe", num_hidden_layers=4)
    layers = EngineConfig(tmp_path, precision, "cpu").load().decoder.layers
    first = layers[0].ops.half if precision == "int8" else precision
    found = [layer.mlp.banks[0].experts.up[0].precision for layer in layers[:3]]
    assert found == [first, first, precision]
    assert len({layer.heads for layer in layers}) == 1  # Their caches are alike.
