import json

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from inlaid import Engine, InlaidError, progress
from inlaid.models.llama import Llama
from inlaid.ops import select_backend
from inlaid.weights import Checkpoint, load, survey, tensors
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


def test_a_family_is_built_twice(llama, monkeypatch):
    reading, build = [], Llama.build

    def counted(family, weights):
        reading.append(weights.reader is not None)
        return build(family, weights)

    monkeypatch.setattr(Llama, "build", counted)
    answer(llama.folder)
    assert reading == [False, True]


def surveyed_and_loaded(folder, build):
    setup = build, select_backend("cpu", 1), {}
    outline, manifest = survey(*setup)
    return outline, manifest, load(*setup, Checkpoint(folder), str, manifest=manifest)


def checkpoint_of(folder, **stored):
    (folder / "config.json").write_text("{}")
    save_file(stored, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "is_other", [lambda w: w.has("other.1"), lambda w: len(w.each("other")) > 1, lambda w: w.stored]
)
def test_another_layout_is_checked_as_strictly(tmp_path, is_other):
    def build(weights):
        names = ["other.0", "other.1"] if is_other(weights) else ["usual"]
        return [weights.array(name, 2).tolist() for name in names]

    stored = {"other.0": torch.ones(2), "other.1": torch.arange(2.0)}
    outline, manifest, model = surveyed_and_loaded(checkpoint_of(tmp_path, **stored), build)
    assert (outline, manifest.nbytes, model) == ([[0, 0]], 8, [[1, 1], [0, 1]])
    checkpoint_of(tmp_path, **{"other.1": torch.ones(3), "other.2": torch.ones(2)})
    with pytest.raises(InlaidError, match=r"missing: other.0; unexpected: other.2; misshapen"):
        surveyed_and_loaded(tmp_path, build)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_data_at_an_odd_offset_is_read_aligned(tmp_path, dtype):
    values = torch.arange(6.0).view(3, 2)
    path = checkpoint_of(tmp_path, x=values.to(dtype)) / "model.safetensors"
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8:][:size] + b" " + data[8 + size :])
    rows = tensors.read_header(path)[0].read(slice(1, 3))
    assert (rows.flags.aligned, rows.itemsize) == (True, dtype.itemsize)
    assert rows.tolist() == values[1:].tolist()


@pytest.mark.parametrize(
    "change",
    [{"data_offsets": [8, 32]}, {"shape": [7]}, {"dtype": "F31"}, {"shape": [-2, -3]}],
    ids=str,
)
def test_a_header_that_contradicts_its_data_is_refused(tmp_path, change):
    header = json.dumps({"x": {"dtype": "F32", "shape": [6], "data_offsets": [0, 24]} | change})
    data = len(header).to_bytes(8, "little") + header.encode() + bytes(24)
    (checkpoint_of(tmp_path) / "model.safetensors").write_bytes(data)
    with pytest.raises(InlaidError, match=r"cannot read model\.safetensors"):
        tensors.TensorFiles(Checkpoint(tmp_path))


def test_a_file_that_is_cut_short_while_it_loads_is_named(tmp_path):
    files = tensors.TensorFiles(Checkpoint(checkpoint_of(tmp_path, x=torch.ones(5000))))
    (tmp_path / "model.safetensors").write_bytes(bytes(100))
    with pytest.raises(InlaidError, match=r"cannot read model\.safetensors"):
        files.read(files.tensors[0])


def test_blocks_leave_memory_once_they_are_read(tmp_path):
    files = tensors.TensorFiles(Checkpoint(checkpoint_of(tmp_path, x=torch.ones(4096, 4096))))
    process = psutil.Process()
    before = process.memory_info().rss
    for block in files.blocks(files.tensors[0], 0, 4096):
        assert np.min(block) == 1
        assert process.memory_info().rss - before < 32 << 20  # Half of the file.


def test_a_released_family_changes_and_keeps_torch_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 4)
    stored = torch.arange(12.0).view(6, 2).bfloat16()

    def build(weights):
        source = weights.source("x", 6, 2)
        changed = source.changed(lambda x: x.flip(0).T.mul_(2), 2, 6)
        return weights.keep(changed, dtype=torch.float16), weights.read and list(source.blocks())

    checkpoint = Checkpoint(checkpoint_of(tmp_path, x=stored))
    kept, blocks = load(build, select_backend("cpu", 1).with_tensors(), {}, checkpoint, str)
    torch.testing.assert_close(kept, 2 * stored.flip(0).T.half(), rtol=0, atol=0)
    torch.testing.assert_close(blocks, list(stored.split(2)), rtol=0, atol=0)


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
