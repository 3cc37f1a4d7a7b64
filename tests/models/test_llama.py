import pytest
import torch

from inlaid import Engine
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, reference_table, table
from tests.families import granite

SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "llama": ("llama", {}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": (
        "llama",
        {
            "rope_parameters": SCALED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0}
        },
    ),
    "qwen2": ("qwen2", {}),
    "yarn": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "window": ("qwen2", {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "granitemoe": ("granitemoe", granite.CHANGES),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_fp32_matches_transformers(tmp_path, backend, variant):
    kind, changes = VARIANTS[variant]
    reference = tiny.text_model(tmp_path, kind, **changes)
    prompt = tiny.token_ids(300)
    with Engine(tmp_path, precision="fp32", device="cpu") as engine:
        reply = engine.generate(prompt, **OBSERVED)
    assert largest_gap(table(reply), reference_table(reference, reply, prompt)) < 2e-4


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_lower_precisions_stay_close(llama, backend, precision):
    prompt = tiny.token_ids(100)
    with Engine(llama.folder, precision=precision, device="cpu") as engine:
        reply = engine.generate(prompt, **OBSERVED)
    assert 0 < mean_kl(table(reply), reference_table(llama.reference, reply, prompt)) < 1e-3


def test_rows_stand_for_their_tokens(llama):
    prompt = tiny.token_ids(70)
    rows = llama.reference.get_input_embeddings()(torch.tensor(prompt))
    with Engine(llama.folder, precision="fp32", device="cpu") as engine:
        plain, given = engine.generate(prompt, **OBSERVED), engine.generate(embeds=rows, **OBSERVED)
        changed = rows.detach().numpy().copy()
        changed[40] += 1
        other = engine.generate(embeds=changed, **OBSERVED)
    assert given.logprobs == plain.logprobs
    assert (given.cached_tokens, other.cached_tokens) == (0, 32)
    assert other.logprobs != plain.logprobs
