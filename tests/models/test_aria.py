import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from inlaid import Engine, Image, InlaidError, Video
from inlaid.cli import app
from inlaid.config import EngineConfig
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, reference_table, table
from tests.families import aria as family

TEXT = "<|img|>and<fim_prefix><|img|><fim_suffix>or<|img|>so?"
PICTURES = [tiny.picture(200, 90, 1), tiny.picture(51, 60, 2), tiny.picture(9, 400, 3)]


@pytest.fixture(scope="module")
def aria(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aria")
    return SimpleNamespace(folder=folder, reference=family.write(folder))


@pytest.fixture
def folder(aria, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(aria.folder, tmp_path / "model")


@pytest.fixture(scope="module")
def engine(aria):
    with Engine(aria.folder, precision="fp32", device="cpu") as engine:
        yield engine


def reference_inputs(text, pictures, queries=(11, 37), **options):
    processor = transformers.AriaProcessor(
        transformers.AriaImageProcessorPil(),
        family.tokenizer(),
        size_conversion=dict(zip((490, 980), queries, strict=True)),
    )
    return dict(processor(text=text, images=pictures, return_tensors="pt", **options))


def gap_to(reference, folder, pictures=PICTURES, text=TEXT, queries=(11, 37), **options):
    inputs = reference_inputs(text, pictures, queries, **options)
    with Engine(folder, precision="fp32", device="cpu", processor_options=options) as engine:
        reply = engine.generate(text, list(map(Image, pictures)), **OBSERVED)
    return largest_gap(table(reply), reference_table(reference, reply, **inputs))


def spans_of(folder, item, **options):
    return list(EngineConfig(folder, processor_options=options).family.processor.expand(item))


def rewrite_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)


@pytest.mark.parametrize("size", [(97, 301), (1, 1), (1500, 1001), (3, 400), (2600, 450)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_image_size": 490, "min_image_size": 100, "image_mean": [0.4, 0.5, 0.6]},
        {"split_image": True},
        {"split_image": True, "max_image_size": 490},
        {"split_image": True, "split_resolutions": [[300, 1100], [1200, 500]], "resample": 2},
    ],
)
def test_crops_are_the_patches_that_transformers_leaves_unmasked(aria, size, options):
    picture, patch = tiny.picture(*size), family.VISION["patch_size"]
    expected = transformers.AriaImageProcessorPil()(picture, return_tensors="pt", **options)
    spans = spans_of(aria.folder, Image(picture), **options)
    for span, values, mask in zip(spans, expected.pixel_values, expected.pixel_mask, strict=True):
        height, width = (math.ceil(int(m.sum()) / patch) * patch for m in (mask[:, 0], mask[0]))
        ours = torch.from_numpy(span.payload.pixels.patchify(1)).permute(2, 0, 1)
        torch.testing.assert_close(ours, values[:, :height, :width], rtol=0, atol=1e-6)
        assert span.length == family.QUERIES[(len(mask) // patch) ** 2]


@pytest.mark.parametrize(
    ("media_options", "split", "lengths"),
    [
        ({"detail": "low"}, False, [11]),
        ({"detail": "low"}, True, [11]),
        ({"max_pixels": 1}, False, [11]),
        ({"max_pixels": 980 * 490 - 1}, False, [11]),
        ({"max_pixels": 980 * 490}, False, [37]),
        ({"max_pixels": 980 * 490 - 1}, True, [11]),
        ({"max_pixels": 4 * 490**2}, True, [37]),
        ({}, True, [37, 37]),
    ],
)
def test_detail_and_max_pixels_choose_the_canvas(aria, media_options, split, lengths):
    item = Image(tiny.picture(1960, 980), **media_options)
    assert [span.length for span in spans_of(aria.folder, item, split_image=split)] == lengths


@pytest.mark.parametrize("canvas", [490, 980])
def test_several_pictures_match_transformers(aria, backend, canvas):
    assert gap_to(aria.reference, aria.folder, max_image_size=canvas) < 2e-4


def test_int8_stays_close(aria):
    with Engine(aria.folder, precision="int8", device="cpu") as engine:
        reply = engine.generate(TEXT, list(map(Image, PICTURES)), **OBSERVED)
    expected = reference_table(aria.reference, reply, **reference_inputs(TEXT, PICTURES))
    assert mean_kl(table(reply), expected) < 1e-3


def test_each_split_picture_has_its_own_number_of_crops(aria):
    pictures = [tiny.picture(1400, 400, 1), tiny.picture(700, 900, 2)]
    options = {"split_image": True, "max_image_size": 490}
    parts = [reference_inputs("a<|img|>b", [picture], **options) for picture in pictures]
    assert [len(part["pixel_values"]) for part in parts] == [3, 4]
    ids = torch.cat([part["input_ids"][0] for part in parts]).tolist()
    pixels = {name: torch.cat([p[name] for p in parts]) for name in ("pixel_values", "pixel_mask")}
    with Engine(aria.folder, precision="fp32", processor_options=options) as engine:
        for prompt in ("a<|img|>ba<|img|>b", ids):
            reply = engine.generate(prompt, list(map(Image, pictures)), **OBSERVED)
            expected = reference_table(aria.reference, reply, ids, **pixels)
            assert largest_gap(table(reply), expected) < 2e-4


def test_the_published_patches_and_queries(tmp_path):
    """Grids 25 and 55 patches across have positions that fp32's rounding decides."""
    reference = family.write(
        tmp_path, vision={"patch_size": 14}, projector_patch_to_query_dict=None
    )
    pictures = [tiny.picture(980, 345, 1), tiny.picture(765, 980, 2)]
    assert gap_to(reference, tmp_path, pictures, "<|img|>a<|img|>", (128, 256)) < 2e-4


def test_more_queries_than_patches(aria, backend):
    assert gap_to(aria.reference, aria.folder, min_image_size=1) < 2e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"vision_feature_layer": -2, "tie_word_embeddings": True},
        {"vision_feature_layer": 1, "text": {"moe_num_shared_experts": 3, "head_dim": 10}},
        {"text": {"hidden_act": "gelu", "mlp_bias": True, "attention_bias": True}},
        {"vision": {"patch_size": 48}, "projector_patch_to_query_dict": {100: 11, 400: 37}},
    ],
)
def test_other_configs_match_transformers(tmp_path, changes):
    assert gap_to(family.write(tmp_path, **changes), tmp_path) < 2e-4


def test_no_shared_experts(tmp_path):
    reference = family.write(tmp_path)
    for layer in reference.model.language_model.layers:
        layer.mlp.shared_experts.down_proj.weight.data.zero_()
    text = family.TEXT | {"moe_num_shared_experts": 0}
    tiny.write_json(tmp_path / "config.json", text_config=text)
    rewrite_tensors(
        tmp_path, lambda tensors: {n: x[:0] if "shared" in n else x for n, x in tensors.items()}
    )
    assert gap_to(reference, tmp_path, max_image_size=490) < 2e-4


def test_names_in_memory_load(aria, folder):
    aria.reference.save_pretrained(folder, save_original_format=False)
    stored = load_file(folder / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in stored
    assert gap_to(aria.reference, folder) < 2e-4


@pytest.mark.parametrize("legacy", [False, True])
def test_published_layouts_load(aria, folder, legacy):
    config = published_config(family.TEXT, family.VISION, family.QUERIES, legacy)
    (folder / "config.json").write_text(json.dumps(config | {"image_token_index": family.IMAGE}))

    def republish(tensors):
        for name in [name for name in tensors if "post_layernorm" in name]:
            tensors[name].zero_()
            if legacy:
                del tensors[name]
        tensors["language_model.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
        return {legacy_name(name) if legacy else name: x for name, x in tensors.items()}

    rewrite_tensors(folder, republish)
    assert gap_to(aria.reference, folder) < 2e-4


def published_config(text, vision, queries, legacy):
    """Sparse: without the keys that have their default values."""
    if legacy:
        text = text | {"moe_intermediate_size": text["intermediate_size"]}
        text["intermediate_size"] = 13_568
    return {
        "model_type": "aria",
        "image_token_index": 9,
        "projector_patch_to_query_dict": queries,
        "text_config": text | {"model_type": "aria_moe_lm" if legacy else "aria_text"},
        "vision_config": vision
        | {"model_type": "aria_vision_model" if legacy else "idefics3_vision"},
    }


def legacy_name(name):
    return (
        name.replace("vision_tower.", "vision_tower.vision_model.")
        .replace("layer_norm_kv", "ln_kv")
        .replace("projector.layer_norm", "projector.ln_ffn")
        .replace("feed_forward", "ffn")
    )


def published_shapes():
    text, vision = 2560, 1152
    shapes = {
        "language_model.lm_head.weight": (100_352, text),
        "language_model.model.embed_tokens.weight": (100_352, text),
        "language_model.model.norm.weight": (text,),
        "vision_tower.embeddings.position_embedding.weight": (4900, vision),
        "multi_modal_projector.query": (256, vision),
        "multi_modal_projector.cross_attn.multihead_attn.in_proj_weight": (3456, vision),
        "multi_modal_projector.cross_attn.multihead_attn.in_proj_bias": (3456,),
    }

    def add(prefix, names, *shape, bias=False):
        for name in names.split():
            shapes[f"{prefix}.{name}.weight"] = shape
            if bias:
                shapes[f"{prefix}.{name}.bias"] = shape[:1]

    for layer in (f"language_model.model.layers.{i}" for i in range(28)):
        add(layer, "input_layernorm post_attention_layernorm", text)
        add(f"{layer}.self_attn", "q_proj k_proj v_proj o_proj", text, text)
        add(f"{layer}.mlp", "router", 64, text)
        add(f"{layer}.mlp.experts", "fc1", 64, text, 3328)
        add(f"{layer}.mlp.experts", "fc2", 64, 1664, text)
        add(f"{layer}.mlp.shared_experts", "gate_proj up_proj", 3328, text)
        add(f"{layer}.mlp.shared_experts", "down_proj", text, 3328)
    add("vision_tower.embeddings", "patch_embedding", vision, 3, 14, 14, bias=True)
    for layer in (f"vision_tower.encoder.layers.{i}" for i in range(27)):
        add(layer, "layer_norm1 layer_norm2", vision, bias=True)
        add(f"{layer}.self_attn", "q_proj k_proj v_proj out_proj", vision, vision, bias=True)
        add(layer, "mlp.fc1", 4304, vision, bias=True)
        add(layer, "mlp.fc2", vision, 4304, bias=True)
    own = "multi_modal_projector"
    add(own, "layer_norm cross_attn.layer_norm cross_attn.layer_norm_kv", vision, bias=True)
    add(f"{own}.cross_attn", "q_proj k_proj v_proj", vision, vision)
    add(f"{own}.cross_attn", "linear multihead_attn.out_proj", vision, vision, bias=True)
    add(own, "feed_forward.linear_in", text, vision)
    add(own, "feed_forward.linear_out", text, text)
    return shapes


@pytest.mark.parametrize(("legacy", "context"), [(False, 65_536), (True, 8192), (True, 65_536)])
def test_full_size_configs_build_without_weights(tmp_path, legacy, context):
    text = {
        "hidden_size": 2560,
        "intermediate_size": 1664,
        "num_hidden_layers": 28,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "vocab_size": 100_352,
        "max_position_embeddings": context,
        "rope_theta": 5_000_000,
        "moe_num_experts": 64,
        "moe_topk": 6,
    }
    vision = {
        "num_hidden_layers": 27,
        "attention_heads": 16,
        "intermediate_size": 4304,
        "image_size": 980,
        "patch_size": 14,
    }
    config = published_config(text, vision, {"1225": 128, "4900": 256}, legacy)
    tiny.write_json(tmp_path / "config.json", **config)
    shapes = EngineConfig(tmp_path).manifest.shapes
    assert shapes == published_shapes()
    # The published index, as copied in hlky/dinoml_v2. It also lists the unused norm's two tensors.
    values = sum(map(math.prod, shapes.values())) + 2 * 1152
    assert (len(shapes) + 2, 2 * values) == (794, 50_614_622_432)

    flags = ["--json", "--memory", "64GiB", "--device", "cpu"]
    facts = json.loads(CliRunner().invoke(app, ["info", "-m", str(tmp_path), *flags]).stdout)
    assert facts["precision"] == {"decoder": "int8", "encoder": "bf16"}
    assert 25.3e9 < facts["memory_plan"]["weights"] < 26.3e9
    assert (facts["memory_plan"]["fits"], facts["memory_plan"]["context"]) == (True, context)
    small = EngineConfig(tmp_path, "int4", "cpu", memory="23GB").plan  # With 1 GB for the runtime.
    assert (small.fits, small.context >= 8192) == (True, True)


def test_ids_need_no_markers_and_the_canvas_follows_the_projector(tmp_path):
    vision = {"image_size": 48, "patch_size": 8}
    reference = family.write(tmp_path, vision=vision, projector_patch_to_query_dict={36: 5})
    tiny.tokenizer(special=[]).save_pretrained(tmp_path)
    picture, ids = tiny.picture(48, 48), [1, *[family.IMAGE] * 5, 2]
    pixels = torch.tensor(list(picture.tobytes())).view(1, 48, 48, 3).permute(0, 3, 1, 2)
    with Engine(tmp_path, precision="fp32") as engine:
        reply = engine.generate(ids, [Image(picture)], **OBSERVED)
    expected = reference_table(reference, reply, ids, pixel_values=pixels / 127.5 - 1)
    assert largest_gap(table(reply), expected) < 2e-4


def test_a_chat_is_prompted_as_by_transformers(aria, engine):
    parts = [{"type": "image"}, {"type": "text", "text": "What?"}]
    text = family.tokenizer().apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False
    )
    reply = engine.chat([Image(PICTURES[0]), "What?"], **OBSERVED)
    expected = reference_table(aria.reference, reply, **reference_inputs(text, PICTURES[:1]))
    assert largest_gap(table(reply), expected) < 2e-4


def test_a_turn_ends_at_the_stop_string_and_none_of_it_streams(engine):
    deltas = list(engine.stream("Hi", schema={"const": "a<|im_b<|im_end|>c"}))
    assert "".join(delta.text for delta in deltas) == '"a<|im_b'
    assert (deltas[-1].reply.text, deltas[-1].reply.finish_reason) == ('"a<|im_b', "stop")


@pytest.mark.parametrize("count", [0, 2, 36, 38])
def test_a_wrong_count_of_placeholders_is_refused(engine, count):
    with pytest.raises(InlaidError, match=f"holds {count} placeholders for 1 media"):
        engine.generate([1, *[family.IMAGE] * count], [Image(PICTURES[0])])


def test_video_is_refused(engine):
    with pytest.raises(InlaidError, match="takes no video input"):
        engine.chat([Video(PICTURES[:1]), "What?"])


def test_unpacked_experts_are_refused(folder):
    name = "language_model.model.layers.0.mlp.experts.experts.0.gate_proj.weight"
    rewrite_tensors(folder, lambda tensors: tensors | {name: torch.zeros(37, 72)})
    with pytest.raises(InlaidError, match="sequential_mlp"):
        Engine(folder)

    tiny.write_json(folder / "model.safetensors.index.json", weight_map={name: "not fetched"})
    with pytest.raises(InlaidError, match="sequential_mlp"):
        EngineConfig(folder)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InlaidError, match="pickled"):
        Engine(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_image_size": 700}, "400 patches.*490, 980"),
        ({"max_image_size": "980"}, "max_image_size must be"),
        ({"min_image_size": 0}, "min_image_size must be"),
        ({"split_image": "no"}, "split_image must be"),
        ({"split_resolutions": [490, 980]}, "split_resolutions must be"),
    ],
)
def test_a_bad_processor_option_is_named(aria, options, cause):
    with pytest.raises(InlaidError, match=cause):
        EngineConfig(aria.folder, processor_options=options)


def test_a_checkpoint_whose_canvas_misfits_still_reads_text(folder):
    tiny.write_json(folder / "preprocessor_config.json", max_image_size=700)
    with Engine(folder) as engine:
        assert len(engine.generate([1, 2], **OBSERVED).token_ids) == 16
        with pytest.raises(InlaidError, match="400 patches"):
            engine.generate("<|img|>", [Image(PICTURES[0])])
