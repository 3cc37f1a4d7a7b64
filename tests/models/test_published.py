"""Qwen3.5, Gemma 4 and the Qwen3 models with experts, against facts of their published files.

The facts come from third-party copies on GitHub: configs in ai-dynamo/aiconfigurator,
ohdearquant/lattice, AI-Hypercomputer/maxtext and username12345678901234567890/RECANT, tensor
listings in 1amageek/swift-lm, and chat templates in huggingface/trl and ollama/ollama. The other
totals and shapes are as public notes on the checkpoints state them.
"""

import math
import re

import pytest
import transformers

from inlaid import Audio, Engine, Image, Video
from inlaid.config import EngineConfig
from inlaid.prompt import Tools
from inlaid.weights import Manifest, Weights
from tests import tiny
from tests.driving import dictated
from tests.families import gemma4, qwen3_5

LAYERS = "model.language_model.layers"
# Depth, width, MLP and heads.
TOWERS = {
    "small": (12, 768, 3072, 12),
    "medium": (24, 1024, 4096, 16),
    "large": (27, 1152, 4304, 16),
}
# Width, layers, heads, KV heads, delta heads, MLP or (experts, chosen, their MLP), and tower.
QWEN = {
    "0.8B": (1024, 24, 8, 2, 16, 3584, "small"),
    "2B": (2048, 24, 8, 2, 16, 6144, "medium"),
    "4B": (2560, 32, 16, 4, 32, 9216, "medium"),
    "9B": (4096, 32, 16, 4, 32, 12288, "large"),
    "27B": (5120, 64, 24, 4, 48, 17408, "large"),
    "35B-A3B": (2048, 40, 16, 2, 32, (256, 8, 512), "large"),
    "122B-A10B": (3072, 48, 32, 2, 64, (256, 8, 1024), "large"),
    "397B-A17B": (4096, 60, 32, 2, 64, (512, 10, 1024), "large"),
}
# Width, layers, how many make a period, heads, KV heads, those of global layers, MLP, and how
# many layers share keys.
GEMMA = {
    "E2B": (1536, 35, 5, 8, 1, None, 6144, 20),
    "E4B": (2560, 42, 6, 8, 2, None, 10240, 18),
    "26B-A4B": (2816, 30, 6, 16, 8, 2, 2112, 0),
    "31B": (5376, 60, 6, 32, 16, 4, 21504, 0),
}
# The values in each checkpoint's files, without scalars.
VALUES = {
    "0.8B": 873_438_784,
    "2B": 2_274_069_824,
    "4B": 4_659_865_088,
    "9B": 9_653_104_368,
    "27B": 27_781_427_952,
    "35B-A3B": 35_951_822_704,
    "122B-A10B": 125_086_497_008,
    "397B-A17B": 403_397_928_944,
    "E2B": 5_123_178_051,
    "E4B": 7_996_156_490,
    "26B-A4B": 25_805_936_206,
    "31B": 31_273_088_876,
}
TENSORS = {"0.8B": 488, "E2B": 2011, "31B": 1188}
QWEN3_EXPERTS = {
    **{"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151_936},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    **{"intermediate_size": 6144, "norm_topk_prob": True, "mlp_only_layers": []},
}


def layer_types(count, period, usual):
    return [usual if (index + 1) % period else "full_attention" for index in range(count)]


def qwen_tower(name, width, deepstack=()):
    keys = ("depth", "hidden_size", "intermediate_size", "num_heads")
    return dict(zip(keys, TOWERS[name], strict=True)) | {
        **{"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2},
        **{"num_position_embeddings": 2304, "out_hidden_size": width},
        "deepstack_visual_indexes": list(deepstack),
    }


def qwen(size):
    width, layers, heads, kv_heads, delta_heads, mlp, tower = QWEN[size]
    kind = "qwen3_5" if isinstance(mlp, int) else "qwen3_5_moe"
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    text = {
        **{"model_type": f"{kind}_text", "hidden_size": width, "num_hidden_layers": layers},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": delta_heads},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
        **{"vocab_size": 248_320, "max_position_embeddings": 262_144, "mlp_only_layers": []},
        **{"attn_output_gate": True, "full_attention_interval": 4, "mtp_num_hidden_layers": 1},
        "layer_types": layer_types(layers, 4, "linear_attention"),
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    if isinstance(mlp, int):
        text["intermediate_size"] = mlp
    else:  # These state neither intermediate_size nor norm_topk_prob.
        text["num_experts"], text["num_experts_per_tok"], hidden = mlp
        text["moe_intermediate_size"] = text["shared_expert_intermediate_size"] = hidden
    return {
        **{"model_type": kind, "text_config": text, "vision_config": qwen_tower(tower, width)},
        **{"image_token_id": 248_056, "video_token_id": 248_057},
        "tie_word_embeddings": size in ("0.8B", "2B", "4B"),
    }


def gemma(size):
    """What a size lacks is null, not absent."""
    width, layers, period, heads, kv_heads, global_heads, mlp, shared = GEMMA[size]
    is_small, has_experts = size.startswith("E"), size == "26B-A4B"
    text = {
        **{"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": mlp},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256},
        **{"num_global_key_value_heads": global_heads, "global_head_dim": 512},
        **{"num_kv_shared_layers": shared, "use_double_wide_mlp": size == "E2B"},
        **{"attention_k_eq_v": not is_small, "hidden_size_per_layer_input": 256 * is_small},
        **{"enable_moe_block": has_experts, "num_experts": None, "top_k_experts": None},
        "layer_types": layer_types(layers, period, "sliding_attention"),
        "sliding_window": 512 if is_small else 1024,
        "use_bidirectional_attention": None if is_small else "vision",
    }
    if has_experts:
        text |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    depth, wide, hidden, heads = (16, 768, 3072, 12) if is_small else TOWERS["large"]
    vision = {
        **{"num_hidden_layers": depth, "hidden_size": wide, "intermediate_size": hidden},
        **{"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": wide // heads},
        **{"patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10_240},
        **{"standardize": not is_small, "use_clipped_linears": is_small, "architectures": None},
    }
    audio = {
        **{"num_hidden_layers": 12, "hidden_size": 1024, "num_attention_heads": 8},
        **{"subsampling_conv_channels": [128, 32], "output_proj_dims": 1536},
        **{"use_clipped_linears": True, "architectures": None},
    }
    towers = {"vision_config": vision, "audio_config": audio if is_small else None}
    return {"model_type": "gemma4", "text_config": text, **towers}


def planned(folder, config):
    tiny.write_json(folder / "config.json", **config)
    return EngineConfig(folder, device="cpu")


def wanted_by(manifest):
    """A tied head is not stored."""
    return {name: s for name, s in manifest.shapes.items() if name not in manifest.fallbacks}


def under(shapes, prefix):
    return {name.removeprefix(prefix): s for name, s in shapes.items() if name.startswith(prefix)}


def values_in(shapes):
    return sum(math.prod(shape) for shape in shapes.values() if shape)


@pytest.mark.parametrize("size", QWEN)
def test_qwen_asks_for_all_that_is_stored(tmp_path, size):
    config, width = planned(tmp_path, qwen(size)), QWEN[size][0]
    wanted = wanted_by(config.manifest)
    # The draft head is a layer of full attention, three norms, and a matrix that joins two rows.
    head = {f"mtp.layers.0.{name}": s for name, s in under(wanted, f"{LAYERS}.3.").items()}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{name}.weight"] = (width,)
    head["mtp.fc.weight"] = (width, 2 * width)
    assert head.items() <= wanted.items()
    assert values_in(wanted) == VALUES[size]
    if size in TENSORS:
        assert len(wanted) == TENSORS[size]


def test_the_layers_of_qwen_with_experts(tmp_path):
    published = qwen("35B-A3B")
    text = published["text_config"]
    text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4]}
    shapes = planned(tmp_path, published).manifest.shapes
    matrices = {"qkv": 8192, "z": 4096, "a": 32, "b": 32}
    assert under(shapes, f"{LAYERS}.0.linear_attn.") == {
        **{f"in_proj_{name}.weight": (rows, 2048) for name, rows in matrices.items()},
        **{"A_log": (32,), "dt_bias": (32,), "conv1d.weight": (8192, 1, 4)},
        **{"norm.weight": (128,), "out_proj.weight": (2048, 4096)},
    }
    assert under(shapes, f"{LAYERS}.3.self_attn.") == {
        **{"q_proj.weight": (8192, 2048), "o_proj.weight": (2048, 4096)},
        **{f"{name}_proj.weight": (512, 2048) for name in "kv"},
        **{f"{name}_norm.weight": (256,) for name in "qk"},
    }
    assert under(shapes, f"{LAYERS}.0.mlp.") == {
        **{"experts.gate_up_proj": (256, 1024, 2048), "experts.down_proj": (256, 2048, 512)},
        **{"gate.weight": (256, 2048), "shared_expert_gate.weight": (1, 2048)},
        **{f"shared_expert.{name}_proj.weight": (512, 2048) for name in ("gate", "up")},
        "shared_expert.down_proj.weight": (2048, 512),
    }


def test_qwen3_with_experts(tmp_path):
    nulls = {"rope_scaling": None, "sliding_window": None, "use_sliding_window": False}
    config = planned(tmp_path, {"model_type": "qwen3_moe", **QWEN3_EXPERTS, **nulls})
    assert values_in(wanted_by(config.manifest)) == 30_532_122_624


def test_qwen3_vl_with_experts_stores_them_transposed(tmp_path):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    published = {
        **{"model_type": "qwen3_vl_moe", "tie_word_embeddings": False},
        "text_config": QWEN3_EXPERTS | {"rope_scaling": rope, "rope_theta": 5_000_000},
        "vision_config": qwen_tower("large", 2048, deepstack=[8, 16, 24]),
    }
    config = planned(tmp_path, published)
    experts = {"gate_up_proj": (128, 2048, 1536), "down_proj": (128, 768, 2048)}
    stored = wanted_by(config.manifest) | {
        f"{LAYERS}.{i}.mlp.experts.{name}": s for i in range(48) for name, s in experts.items()
    }
    assert (len(stored), values_in(stored)) == (882, 31_070_754_032)
    manifest = Manifest()
    config.family.build(Weights(config.ops, config.precisions, manifest, stored=stored))
    assert manifest.shapes == stored


@pytest.mark.parametrize("size", GEMMA)
def test_gemma_asks_for_all_that_is_stored_but_unused_keys(tmp_path, size):
    config = planned(tmp_path, gemma(size))
    wanted = wanted_by(config.manifest)
    _, layers, period, *_, shared = GEMMA[size]
    # A layer that shares keys is stored like the first of its type.
    unused = {
        f"{LAYERS}.{i}.{name}": shape
        for i in range(layers - shared, layers)
        for name, shape in under(wanted, f"{LAYERS}.{i % period}.").items()
        if re.match(r"self_attn\.[kv]_", name)
    }
    assert values_in(wanted) + values_in(unused) == VALUES[size]
    if size in TENSORS:
        assert len(wanted) + len(unused) == TENSORS[size]
    assert [name for name in wanted | unused if not config.family.rename(name)] == list(unused)
    assert config.inputs == ["text", "image", "video", *["audio"] * size.startswith("E")]


def test_the_attention_and_tower_of_the_largest_gemma(tmp_path):
    shapes = planned(tmp_path, gemma("31B")).manifest.shapes
    for layer, size, keys, projected in (58, 256, 4096, "kv"), (59, 512, 2048, "k"):
        assert under(shapes, f"{LAYERS}.{layer}.self_attn.") == {
            **{"q_proj.weight": (32 * size, 5376), "o_proj.weight": (5376, 32 * size)},
            **{f"{name}_proj.weight": (keys, 5376) for name in projected},
            **{f"{name}_norm.weight": (size,) for name in "qk"},
        }
    tower = under(shapes, "model.vision_tower.")
    assert {name: s for name, s in tower.items() if not name.startswith("encoder.")} == {
        **{"std_bias": (1152,), "std_scale": (1152,)},
        "patch_embedder.input_proj.weight": (1152, 768),
        "patch_embedder.position_embedding_table": (2, 10_240, 1152),
    }
    assert tower["encoder.layers.26.mlp.up_proj.linear.weight"] == (4304, 1152)


def test_gemmas_processor_file_scales_pictures_and_frames_alike(tmp_path):
    """It turns normalizing off for pictures, and on but without effect for frames."""
    pixels = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "rescale_factor": 1 / 255}
    tiny.write_json(
        tmp_path / "processor_config.json",
        image_processor=pixels | {"do_normalize": False, "max_soft_tokens": 280},
        video_processor=pixels | {"do_normalize": True, "max_soft_tokens": 70, "num_frames": 32},
        feature_extractor={
            **{"sampling_rate": 16_000, "frame_length": 320, "hop_length": 160, "fft_length": 512},
            **{"min_frequency": 0.0, "max_frequency": 8000.0, "mel_floor": 0.001},
            **{"preemphasis": 0.0, "input_scale_factor": 1.0, "per_bin_mean": None},
        },
    )
    processor, square = planned(tmp_path, gemma("E2B")).family.processor, tiny.picture(99, 99)
    items = Image(square), Video([square]), Audio(gemma4.sound(30 * 16_000), sample_rate=16_000)
    spans = [piece for x in items for piece in processor.expand(x) if not isinstance(piece, str)]
    assert [span.length for span in spans] == [16 * 16, 8 * 8, 750]
    for span in spans[:2]:
        scale = span.payload.frames[0].normalization
        assert [*scale.mean, *scale.std] == pytest.approx([127.5] * 6)


def add_tokens(folder, special, plain, eos):
    """Adds what the tiny tokenizer lacks, and leaves one end, which config.json names."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(plain)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tiny.write_json(folder / "config.json", eos_token_id=tokenizer.convert_tokens_to_ids(eos))


def told_apart(folder, ending, answer):
    """The thinking and the text of an answer to a prompt with this ending."""
    template = "{# <|tool_call> #}" * ("channel" in ending) + "{{ messages[0].content ~ %r }}"
    (folder / "chat_template.jinja").write_text(template % ending)
    with Engine(folder, device="cpu") as engine:
        reply = dictated(engine, answer, Tools(), max_tokens=20)
    assert reply.finish_reason == "stop"
    return reply.reasoning, reply.text


def test_qwens_prompt_opens_or_closes_its_thinking_and_a_turn_ends_the_answer(tmp_path):
    """config.json names only the end of a text."""
    qwen3_5.write(tmp_path)
    add_tokens(tmp_path, ["<|endoftext|>"], ["<think>", "</think>"], eos="<|endoftext|>")
    assert told_apart(tmp_path, "<think>\n", "Hm.</think>\n\nYes<|im_end|>!") == ("Hm.", "Yes")
    assert told_apart(tmp_path, "<think>\n\n</think>\n\n", "Yes<|im_end|>!") == ("", "Yes")


def test_gemmas_prompt_opens_or_closes_its_thought_and_a_result_is_not_invented(tmp_path):
    """With thinking on, an open thought follows a tool's result. With it off, the 31B gets an empty
    one. config.json does not name the start of a result as an end."""
    gemma4.write(tmp_path)
    add_tokens(tmp_path, ["<turn|>"], ["thought"], eos="<turn|>")
    opened = "<|channel>thought\n"
    assert told_apart(tmp_path, opened, "Hm.<channel|>Yes<turn|>!") == ("Hm.", "Yes")
    assert told_apart(tmp_path, f"{opened}<channel|>", "Yes<|tool_response>!") == ("", "Yes")
