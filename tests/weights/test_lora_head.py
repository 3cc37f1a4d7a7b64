"""Adapters on the head and the embeddings, and the whole tensors that PEFT saves with them."""

import copy
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from inlaid import Engine, Image
from inlaid.errors import CheckpointError
from inlaid.weights import tensors
from tests import tiny
from tests.compare import OBSERVED, largest_gap, table
from tests.families import inkling, qwen3_vl
from tests.weights.test_lora import PROMPT, adapt, gap, together

FP32 = {"precision": "fp32", "device": "cpu", "threads": 1}


@pytest.fixture(scope="module", params=["untied", "tied"])
def base(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    changes = {"tie_word_embeddings": request.param == "tied", "attention_bias": True}
    model = tiny.text_model(folder, **changes)
    if request.param == "tied":  # Logits of an ordinary size, for the one tolerance.
        model.lm_head.weight.data /= 8
        model.save_pretrained(folder)
    return SimpleNamespace(folder=folder, reference=model)


def nudge(*parts):
    """Stands for training: changes the whole tensors whose names hold one of `parts`."""

    def train(model):
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if any(part in name for part in parts):
                parameter += torch.randn_like(parameter) / 10

    return train


def merged_reply(base, adapter):
    with Engine(base.folder, lora=adapter, **FP32) as engine:
        return engine.generate(PROMPT, **OBSERVED)


def test_the_head_merged_and_side_by_side(base, tmp_path, backend, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 700)
    folders = {name: tmp_path / name for name in "ab"}
    references = {
        "a": adapt(base.reference, folders["a"], ["lm_head"]),
        None: base.reference,
        "b": adapt(base.reference, folders["b"], ["q_proj", "lm_head"], 1),
    }
    assert "base_model.model.lm_head.base_layer.weight" in load_file(
        folders["a"] / "adapter_model.safetensors"
    )
    reply = merged_reply(base, folders["a"])
    assert gap(references["a"], reply) < 2e-4 < 0.1 < gap(base.reference, reply)
    with Engine(base.folder, lora=folders, **FP32) as engine:
        engine._core.scheduler.step_tokens = 50  # Some steps want the logits of only some rows.
        for name, reply in zip(references, together(engine, list(references)), strict=True):
            assert gap(references[name], reply) < 2e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_copy_that_was_only_rounded_is_no_change(llama, tmp_path, dtype):
    adapt(copy.deepcopy(llama.reference).to(dtype), tmp_path, ["lm_head"])
    with Engine(llama.folder, lora={"a": tmp_path}, **FP32) as engine:
        beside = engine.generate(PROMPT, adapter="a", **OBSERVED)
    assert largest_gap(table(beside), table(merged_reply(llama, tmp_path))) < 2e-4


MERGED_ONLY = {
    "a trained head": {"targets": ["lm_head"], "train": nudge("lm_head.base_layer")},
    "embeddings": {"targets": ["embed_tokens"]},
    "both, trained": {
        "targets": ["embed_tokens", "lm_head"],
        "train": nudge("embed_tokens.base_layer"),
    },
    "saved head and norms": {"modules_to_save": ["lm_head", "norm"], "train": nudge("to_save")},
    "saved embeddings": {"modules_to_save": ["embed_tokens"], "train": nudge("to_save")},
    "biases": {"bias": "all", "train": nudge(".bias")},
}


@pytest.mark.parametrize("name", MERGED_ONLY)
def test_what_else_differs_is_used_when_merged_and_refused_side_by_side(base, tmp_path, name):
    reference = adapt(base.reference, tmp_path, **{"targets": ["q_proj"]} | MERGED_ONLY[name])
    assert gap(reference, merged_reply(base, tmp_path)) < 2e-4
    with pytest.raises(CheckpointError, match="usable only if the adapter is merged"):
        Engine(base.folder, lora={"a": tmp_path})


def test_a_convolution_and_a_padded_scaled_head(tmp_path):
    """`proj` is also the name of Qwen3-VL's patch embedding."""
    for family, target in (qwen3_vl, "proj"), (inkling, "lm_head"):
        plain, adapter, whole = (tmp_path / f"{target} {part}" for part in "abc")
        adapted = adapt(family.write(plain), adapter, [target])
        family.write(whole)
        adapted.merge_and_unload().save_pretrained(whole)

        def scores(folder, lora=None, name=None):
            with Engine(folder, lora=lora, **FP32) as engine:
                asked = [Image(tiny.picture(30, 24)), "Well?"]
                return table(engine.chat(asked, adapter=name, **OBSERVED | {"max_tokens": 2}))

        expected = scores(whole)
        assert largest_gap(scores(plain), expected) > 0.01
        assert largest_gap(scores(plain, adapter), expected) < 2e-4
        assert largest_gap(scores(plain, {"a": adapter}, "a"), expected) < 2e-4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"trainable_token_indices": [3]}, "unexpected.*trainable_tokens_delta"),
        ({"lora_bias": True}, r"unexpected.*lora_B\.bias"),
    ],
)
def test_what_cannot_be_used_is_named(llama, tmp_path, settings, cause):
    adapt(llama.reference, tmp_path, ["q_proj"], init_lora_weights=True, **settings)
    with pytest.raises(CheckpointError, match=cause):
        Engine(llama.folder, lora=tmp_path)


def test_a_grown_vocabulary_is_named(llama, tmp_path):
    grown = copy.deepcopy(llama.reference)
    grown.resize_token_embeddings(tiny.VOCAB + 2, mean_resizing=False)
    adapt(grown, tmp_path, ["lm_head"])
    with pytest.raises(CheckpointError, match=r"lm_head.* is \[303, 72\], not \[301, 72\]"):
        Engine(llama.folder, lora=tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"init_lora_weights": "astra"}, "convert it to a plain LoRA"),
        ({"init_lora_weights": "lora_ga"}, "convert it to a plain LoRA"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config is not supported"),
        ({"use_rslora": "false"}, 'use_rslora is "false", not true or false'),
        ({"rank_pattern": ["q_proj"]}, r'rank_pattern is \["q_proj"\], not an object'),
        ({"r": None}, "r is null, not a whole number"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(llama, tmp_path, changes, cause):
    adapt(llama.reference, tmp_path, ["q_proj"])
    tiny.write_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        Engine(llama.folder, lora=tmp_path)
