"""A quantized checkpoint answers as a plain one does that holds what its tensors stand for."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from inlaid import Engine
from inlaid.config import EngineConfig
from inlaid.errors import CheckpointError
from inlaid.weights import tensors
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, table
from tests.families import ernie, gemma4, inkling, qwen3_5, qwen3_vl
from tests.weights import formats

PROMPT = tiny.token_ids(40)
FP8, GPTQ = {"quant_method": "fp8"}, {"quant_method": "gptq", "bits": 4, "group_size": 32}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def compressed(layout, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


PACKED = compressed("pack-quantized", num_bits=4, group_size=32)
INT8 = compressed("int-quantized", num_bits=8)
IN_FOUR_BITS = {
    "gptq": (GPTQ, formats.gptq),
    "gptq in activation order": (GPTQ, partial(formats.gptq, shuffled=True)),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, partial(formats.gptq, less=0)),
    "gptq in 2 bits": (GPTQ | {"bits": 2}, partial(formats.gptq, bits=2)),
    "awq": ({"quant_method": "awq", "version": "GEMM", "group_size": 32}, formats.awq),
    "packed": (PACKED, partial(formats.pack_quantized, symmetric=True)),
    "packed with zeros": (PACKED, partial(formats.pack_quantized, symmetric=False)),
    "nf4": (NF4, partial(formats.nf4, nested=False)),
    "nested nf4": (NF4, partial(formats.nf4, nested=True)),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, formats.nvfp4),
    "compressed nvfp4": (compressed("nvfp4-pack-quantized"), formats.compressed_nvfp4),
    "nf4 stored as bf16": (NF4, partial(formats.nf4, nested=True, storage=torch.bfloat16)),
}
FORMATS = IN_FOUR_BITS | {
    "fp8 by tensor": (FP8, partial(formats.fp8, block=(0, 0), shape=())),
    "fp8 by channel": (compressed("float-quantized"), partial(formats.fp8, block=(1, 0))),
    "fp8 by block": (
        FP8 | {"weight_block_size": [20, 64]},
        partial(formats.fp8, block=(20, 64), suffix="_scale_inv"),
    ),
    "gptq in 8 bits": (GPTQ | {"bits": 8}, partial(formats.gptq, bits=8)),
    "int8 with an input zero": (INT8, partial(formats.int8, asymmetric=False)),
    "int8 with zeros": (INT8, partial(formats.int8, asymmetric=True)),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    tiny.text_model(folder, hidden_size=96, intermediate_size=176)
    return folder


def twins(plain, tmp_path, settings, write):
    """The quantized checkpoint, and its plain twin. `write` may map patterns to writers."""
    torch.manual_seed(0)
    original = load_file(plain / "model.safetensors")
    stored, meant = dict(original), dict(original)
    for name in [name for name in original if re.search(r"_proj(_qkv|_z)?\.weight$", name)]:
        writers = write if isinstance(write, dict) else {"": write}
        own = next(writer for pattern, writer in writers.items() if re.search(pattern, name))
        parts, meant[name] = own(*stored.pop(name).shape)
        stored |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
    stored["model.layers.0.self_attn.k_scale"] = stored["model.layers.0.self_attn.v_scale"] = (
        torch.tensor(0.02)
    )
    folders = saved(plain, tmp_path / "quantized", stored), saved(plain, tmp_path / "twin", meant)
    tiny.write_json(folders[0] / "config.json", quantization_config=settings)
    return folders


def saved(like, folder, contents):
    shutil.copytree(like, folder)
    copies = {name: x.contiguous().clone() for name, x in contents.items()}
    save_file(copies, folder / "model.safetensors")
    return folder


def scores(folder, precision="fp32", steps=4, **options):
    with Engine(folder, precision=precision, device="cpu", **options) as engine:
        return table(engine.generate(PROMPT, **OBSERVED | {"max_tokens": steps}))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_equals_its_definition(plain, tmp_path, monkeypatch, backend, name):
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 1100)  # Blocks of rows that split words.
    quantized, twin = twins(plain, tmp_path, *FORMATS[name])
    expected = scores(twin)
    assert largest_gap(scores(quantized), expected) < 0.002
    assert mean_kl(scores(quantized, "int8", steps=1), expected[:1]) < 0.01


@pytest.mark.parametrize("name", IN_FOUR_BITS)
def test_four_bits_stay_four_bits(plain, tmp_path, name):
    quantized, twin = twins(plain, tmp_path, *FORMATS[name])

    def mlp_words(folder):
        mlp = EngineConfig(folder, "bf16", "cpu").load().decoder.layers[0].mlp.feedforward
        return mlp.up.packed.words + mlp.down.packed.words

    assert mlp_words(quantized) < 0.4 * mlp_words(twin)
    matrices = sum(
        x.numel() for n, x in load_file(twin / "model.safetensors").items() if "proj" in n
    )
    small, large = (
        EngineConfig(folder, "bf16", "cpu").plan.weights for folder in (quantized, twin)
    )
    assert 1.3 < (large - small) / matrices < 1.5


READ_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from inlaid.weights import Checkpoint
from inlaid.weights.quantized import tensor_files
for folder in sys.argv[1:]:
    files = tensor_files(Checkpoint(folder))
    (weight,) = (tensor for tensor in files.tensors if tensor.name == "x.weight")
    print(sum(block.size for block in files.blocks(weight, 0, 96)))
"""


def test_every_format_is_read_without_torch(tmp_path):
    for name, (settings, write) in FORMATS.items():
        (folder := tmp_path / name).mkdir()
        parts = {f"x.{part}": x.contiguous().clone() for part, x in write(96, 64)[0].items()}
        save_file(parts, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    counts = subprocess.check_output(
        [sys.executable, "-c", READ_WITHOUT_TORCH, *tmp_path.iterdir()]
    )
    assert counts.split() == [b"6144"] * len(FORMATS)


def group(layout, targets, **weights):
    return {"format": layout, "targets": targets, "weights": weights}


def mixed(*groups):
    numbered = {f"group_{number}": own for number, own in enumerate(groups)}
    return compressed("mixed-precision") | {"config_groups": numbered}


BY_CHANNEL = partial(formats.fp8, block=(1, 0))
PACK = partial(formats.pack_quantized, symmetric=False)
MLPS = [f"model.layers.{i}.mlp.{kind}_proj" for i in (0, 1) for kind in ("gate", "up", "down")]
SEVERAL_GROUPS = {
    "widths and group sizes": (
        mixed(
            group("pack-quantized", ["Linear"], num_bits=8, group_size=32),
            group("pack-quantized", [r"re:.*mlp\.(gate|up)_proj"], num_bits=4, group_size=32),
            group("pack-quantized", ["re:.*down_proj"], num_bits=4, group_size=16),
        ),
        {"attn": partial(PACK, bits=8), "down": partial(PACK, size=16), "": PACK},
    ),
    "formats, some within one fused matrix": (
        mixed(
            {"targets": ["LlamaAttention"], "weights": None},
            group("int-quantized", ["re:.*q_proj"], num_bits=8),
            group("float-quantized", ["re:.*attn"], num_bits=8),
            group("nvfp4-pack-quantized", MLPS, num_bits=4),
        ),
        {
            "q_proj": partial(formats.int8, asymmetric=True),
            "attn": BY_CHANNEL,
            "": formats.compressed_nvfp4,
        },
    ),
    "modelopt": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}}
            | {name: {"quant_algo": "NVFP4"} for name in MLPS},
        },
        {"attn": BY_CHANNEL, "": formats.nvfp4},
    ),
}


@pytest.mark.parametrize("name", SEVERAL_GROUPS)
def test_several_groups_in_one_checkpoint(plain, tmp_path, name):
    quantized, twin = twins(plain, tmp_path, *SEVERAL_GROUPS[name])
    assert largest_gap(scores(quantized), scores(twin)) < 0.002
    small, large = (
        EngineConfig(folder, "bf16", "cpu").plan.weights for folder in (quantized, twin)
    )
    in_four_bits = len(MLPS) * 96 * 176
    assert 1.2 < (large - small) / in_four_bits < 1.5


def test_experts_whose_matrices_are_in_two_formats(tmp_path):
    ernie.write(tmp_path / "plain")
    settings = mixed(
        group("float-quantized", ["Linear"], num_bits=8),
        group("pack-quantized", ["re:.*(gate|up)_proj"], num_bits=4, group_size=32),
    )
    writers = {"(gate|up)_proj": PACK, "": BY_CHANNEL}
    quantized, twin = twins(tmp_path / "plain", tmp_path, settings, writers)
    assert mean_kl(scores(quantized, "int8", steps=1), scores(twin, steps=1)) < 0.01


PRODUCER = {"producer": {"name": "modelopt", "version": "0.29.0"}}


@pytest.mark.parametrize(
    ("key", "settings", "write"),
    [
        ("quantization_config", PRODUCER | {"quant_algo": "FP8"}, BY_CHANNEL),
        (
            "quantization_config",
            PRODUCER | {"quantization": {"quant_algo": "NVFP4"}},
            formats.nvfp4,
        ),
        ("quantization_config", {"load_in_4bit": True}, partial(formats.nf4, nested=False)),
        ("compression_config", compressed("float-quantized"), BY_CHANNEL),
    ],
)
def test_configs_as_older_releases_wrote_them(plain, tmp_path, key, settings, write):
    quantized, twin = twins(plain, tmp_path, None, write)
    tiny.write_json(quantized / "config.json", **{key: settings})
    assert largest_gap(scores(quantized), scores(twin)) < 0.002


def test_ranks_divide_codes_in_any_order(plain, tmp_path):
    quantized, twin = twins(plain, tmp_path, *FORMATS["gptq in activation order"])
    assert largest_gap(scores(quantized, tensor_parallel=2), scores(twin)) < 0.002


def test_ernies_experts_and_reordered_heads(tmp_path):
    ernie.write(tmp_path / "plain")
    quantized, twin = twins(tmp_path / "plain", tmp_path, *FORMATS["nested nf4"])
    assert largest_gap(scores(quantized), scores(twin)) < 0.002


@pytest.mark.parametrize("family", [gemma4, qwen3_5, qwen3_vl])
@pytest.mark.parametrize("name", ["fp8 by block", "nested nf4"])
def test_a_quantized_decoder_beside_its_plain_tower(tmp_path, family, name):
    family.write(tmp_path / "plain")
    quantized, twin = twins(tmp_path / "plain", tmp_path, *FORMATS[name])
    assert largest_gap(scores(quantized), scores(twin)) < 0.002


def test_inklings_routed_experts_beside_plain_ones(tmp_path, monkeypatch, backend):
    torch.manual_seed(0)
    monkeypatch.setattr(
        inkling, "TEXT", inkling.TEXT | {"hidden_size": 80, "moe_intermediate_size": 48}
    )
    inkling.write(plain := tmp_path / "plain")
    stored = load_file(plain / "model.safetensors")
    meant = dict(stored)
    for name in (f"model.llm.layers.1.mlp.experts.w{n}_weight" for n in (13, 2)):
        names = name, f"{name}.scale", f"{name}.scale2"
        parts, meant[name] = formats.nvfp4(*meant[name].shape, names=names)
        stored |= parts | {f"{name}.input_amax": torch.ones(1)}
        stored[f"{name}.original_shape"] = torch.tensor(meant[name].shape)
    quantized = saved(plain, tmp_path / "quantized", stored)
    tiny.write_json(quantized / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    expected = scores(saved(plain, tmp_path / "twin", meant))
    assert largest_gap(scores(quantized), expected) < 0.002
    assert mean_kl(scores(quantized, "int8", steps=1), expected[:1]) < 0.01


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"bits": 3}, "'gptq' in 3 bits, which is not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, "layout 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "layout 'gemv'"),
        (NF4 | {"load_in_8bit": True}, "'bitsandbytes' in 8 bits"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        ({"quant_method": "compressed-tensors"}, "unusual settings"),
        (GPTQ | {"group_size": 16}, r"do not fit its quantization: .*\.scales is \[6, 96\], not"),
        (FP8, "missing: model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_what_cannot_be_read_is_named(plain, tmp_path, settings, cause):
    quantized, _ = twins(plain, tmp_path, settings, formats.gptq)
    with pytest.raises(CheckpointError, match=cause):
        Engine(quantized)


def test_a_surplus_bias_is_skipped_only_if_it_is_zero(plain, tmp_path):
    def biased(*shape):
        parts, weights = formats.gptq(*shape)
        return parts | {"bias": torch.ones(shape[0])}, weights

    with pytest.raises(CheckpointError, match=r"unexpected: .*\.bias"):
        Engine(twins(plain, tmp_path, GPTQ, biased)[0])
