"""Values in a checkpoint's JSON files that are null, of the wrong kind, or rarely given."""

import json
import shutil
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers

from inlaid import Engine, Image
from inlaid.config import EngineConfig
from inlaid.errors import CheckpointError
from tests import tiny
from tests.compare import OBSERVED, largest_gap, reference_table, table
from tests.families import ernie

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
FP32 = {"precision": "fp32", "device": "cpu", "threads": 1}
PROMPT, SHORT = tiny.token_ids(40), OBSERVED | {"max_tokens": 2}


@pytest.fixture(scope="module")
def written(tmp_path_factory, llama, smolvlm, siglip):
    folders = {"llama": llama.folder, "smolvlm": smolvlm.folder, "siglip": siglip.folder}

    def folder_of(family):
        if family not in folders:
            folders[family] = tmp_path_factory.mktemp(family)
            import_module(f"tests.families.{family}").write(folders[family])
        return folders[family]

    return folder_of


@pytest.fixture
def edited(written, tmp_path):
    def edit(family, changes, file=CONFIG):
        """A copy of a family's checkpoint. The keys of `changes` are dotted paths."""
        folder = shutil.copytree(written(family), tmp_path / family)
        stored = json.loads((folder / file).read_text())
        for path, value in changes.items():
            *outer, key = path.split(".")
            target = stored
            for name in outer:
                target = target[name]
            target[key] = value
        (folder / file).write_text(json.dumps(stored))
        return folder

    return edit


def scores(folder, asked="Well?"):
    with Engine(folder, **FP32) as engine:
        return table(engine.chat(asked, **SHORT))


@pytest.mark.parametrize(
    ("family", "path", "value", "cause"),
    [
        *[
            (family, "text_config", None, "text_config is null, not an object")
            for family in ("aria", "ernie", "inkling", "qwen3_vl", "smolvlm")
        ],
        ("qwen3_vl", "vision_config", None, "vision_config is null, not an object"),
        ("siglip", "vision_config", "big", 'vision_config is "big", not an object'),
        ("llama", "rope_scaling", "yarn", 'rope_scaling is "yarn", not an object'),
        ("llama", "rope_scaling", {"type": "linear", "factor": [2]}, "factor is .2., not a number"),
        ("llama", "rope_parameters", {"full_attention": {"rope_theta": 9}}, "by type of layer"),
        ("llama", "quantization_config", ["awq"], "quantization_config is .*, not an object"),
        ("llama", "quantization_config", {"bits": 4}, "quantization_config has no quant_method"),
        ("llama", "hidden_size", "72", 'hidden_size is "72", not a whole number'),
        ("llama", "tie_word_embeddings", "false", '"false", not true or false'),
        ("llama", "model_type", None, "there is no model_type"),
        ("llama", "is_causal", False, "is_causal is false"),
        ("smolvlm", "vision_config.layer_norm_eps", None, "layer_norm_eps is null, not a number"),
        ("smolvlm", "image_token_id", "<image>", 'image_token_id is "<image>", not a token id'),
        ("ernie", "text_config.moe_num_experts", None, "moe_num_experts is null"),
        ("ernie", "text_config.rope_scaling", {"type": "linear", "factor": 2}, "scaling 'linear'"),
        ("aria", "logit_scale", [2], "logit_scale is .2., not a number"),
    ],
)
def test_a_value_that_cannot_be_used_is_named(edited, family, path, value, cause):
    with pytest.raises(CheckpointError, match=cause):
        EngineConfig(edited(family, {path: value}), **FP32)


def test_nulls_and_spellings_whose_meaning_is_clear_change_nothing(llama, edited):
    nulls = "vision_config rope_scaling quantization_config partial_rotary_factor head_dim mlp_bias"
    changes = dict.fromkeys(nulls.split()) | {"rms_norm_eps": "1e-6", "hidden_size": 72.0}
    assert torch.equal(scores(edited("llama", changes)), scores(llama.folder))


def test_a_null_among_a_processors_settings_is_its_default(smolvlm, edited):
    nulls = "do_normalize do_rescale do_resize resample rescale_factor video_sampling.fps"
    folder = edited("smolvlm", dict.fromkeys(nulls.split()), "preprocessor_config.json")
    asked = [Image(tiny.picture(30, 24)), "Well?"]
    assert torch.equal(scores(folder, asked), scores(smolvlm.folder, asked))


@pytest.mark.parametrize(
    ("file", "path", "value"),
    [
        ("preprocessor_config.json", "do_normalize", "false"),
        ("preprocessor_config.json", "image_mean", [0.5, None, 0.5]),
        ("processor_config.json", "image_processor", "SmolVLMImageProcessor"),
    ],
)
def test_a_processors_setting_of_the_wrong_kind_is_named(edited, file, path, value):
    with pytest.raises(CheckpointError, match=f"in {file}, {path} is "):
        EngineConfig(edited("smolvlm", {path: value}, file), **FP32)


@pytest.mark.parametrize("weight_map", [None, ["a.safetensors"], {"lm_head.weight": None}])
def test_an_index_of_the_wrong_form_is_named(llama_copy, weight_map):
    (llama_copy / "model.safetensors").unlink()
    tiny.write_json(llama_copy / INDEX, weight_map=weight_map)
    with pytest.raises(CheckpointError, match=f"in {INDEX}, .* is (null|.*a.safetensors.*), not a"):
        Engine(llama_copy)


def test_arias_logit_scale_multiplies_its_logits(written, edited):
    plain = scores(written("aria"))
    scaled = scores(edited("aria", {"logit_scale": 0.4}))
    assert largest_gap(scaled, (0.4 * plain).log_softmax(-1)) < 2e-4


def gap_to_transformers(folder, model_class=transformers.AutoModelForCausalLM):
    with Engine(folder, **FP32) as engine:
        reply = engine.generate(PROMPT, **SHORT)
    reference = model_class.from_pretrained(folder, experts_implementation="eager")
    return largest_gap(table(reply), reference_table(reference, reply, PROMPT))


def test_the_trained_length_at_the_top_of_a_config_wins(edited):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 16}
    assert gap_to_transformers(edited("llama", changes)) < 2e-4


def test_ernies_rotary_settings_under_their_older_key(edited):
    rope = ernie.TEXT["rope_parameters"] | {"rope_theta": 7.0}
    folder = edited("ernie", {"text_config.rope_scaling": rope})
    assert gap_to_transformers(folder, transformers.AutoModelForImageTextToText) < 2e-4


def test_a_model_for_vectors_may_attend_both_ways(tmp_path):
    model = tiny.text_model(tmp_path, "qwen3", head_dim=20, is_causal=False)
    tiny.write_json(tmp_path / CONFIG, architectures=["Qwen3Model"])
    ids = torch.tensor([tiny.tokenizer().encode("Both ways")])
    expected = model.model(ids).last_hidden_state[0, -1].detach()
    with Engine(tmp_path, **FP32) as engine:
        (vector,) = engine.embed(["Both ways"])
    assert np.allclose(vector, expected / expected.norm(), atol=1e-5)
