import pytest
import torch
from safetensors.torch import load_file, save_file

from inlaid import Engine, InlaidError, progress
from inlaid.weights import tensors
from tests import tiny
from tests.compare import OBSERVED, largest_gap, table

NORM = "model.layers.1.input_layernorm.weight"


def answer(folder):
    with Engine(folder, precision="fp32") as engine:
        return engine.generate(tiny.token_ids(9), **OBSERVED)


def rewrite(folder, changes):
    path = folder / "model.safetensors"
    changed = load_file(path, backend="pread") | changes
    save_file({name: value for name, value in changed.items() if value is not None}, path)


def test_shards_read_in_small_blocks_give_the_same_model(llama, llama_copy, monkeypatch):
    expected = answer(llama.folder)
    (llama_copy / "model.safetensors").unlink()
    llama.reference.save_pretrained(llama_copy, max_shard_size="100KB")
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 1000)
    assert answer(llama_copy).logprobs == expected.logprobs

    shard = sorted(llama_copy.glob("model-*"))[2]
    shard.unlink()
    with pytest.raises(InlaidError, match=f"has no {shard.name}"):
        Engine(llama_copy)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_load(llama, llama_copy, dtype):
    stored = load_file(llama.folder / "model.safetensors")
    rewrite(llama_copy, {name: value.to(dtype) for name, value in stored.items()})
    assert largest_gap(table(answer(llama_copy))[0], table(answer(llama.folder))[0]) < 0.05


def test_progress_runs_to_the_end(llama):
    reports = []
    token = progress.callback.set(lambda *report: reports.append(report))
    answer(llama.folder)
    progress.callback.reset(token)
    total = llama.reference.num_parameters()
    assert reports[-2:] == [("Loading", total, total), ("Reading", 9, 9)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f"missing: {NORM}"),
        ({"lm_head.weight": None}, "missing: lm_head.weight"),
        ({"model.extra": torch.ones(1)}, "unexpected: model.extra"),
        ({NORM: torch.ones(3)}, rf"misshapen: {NORM} is \[3\], not \[72\]"),
        ({NORM: torch.ones(72, dtype=torch.int8)}, f"{NORM} is I8"),
    ],
)
def test_a_tensor_at_fault_is_named(llama_copy, changes, cause):
    rewrite(llama_copy, changes)
    with pytest.raises(InlaidError, match=cause):
        Engine(llama_copy)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'.*llama"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"hidden_size": -72}, "would have the shape"),
        ({"hidden_size": 2**20, "num_hidden_layers": 999}, "of memory"),
    ],
)
def test_a_config_at_fault_is_explained(llama_copy, changes, cause):
    tiny.write_json(llama_copy / "config.json", **changes)
    with pytest.raises(InlaidError, match=cause):
        Engine(llama_copy)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_empty_or_truncated_file_is_named(llama_copy, name, kept):
    path = llama_copy / name
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InlaidError, match=name):
        Engine(llama_copy)


def test_configs_saved_by_notepad_load(llama, llama_copy):
    for path in llama_copy.glob("*config.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert answer(llama_copy).token_ids == answer(llama.folder).token_ids


def test_a_path_that_is_no_folder_is_explained(tmp_path):
    with pytest.raises(InlaidError, match="neither a folder nor a Hub id"):
        Engine(tmp_path / "absent")
