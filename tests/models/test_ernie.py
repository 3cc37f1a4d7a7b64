import json
import math
import shutil
from types import SimpleNamespace

import font_roboto
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata
from typer.testing import CliRunner

from inlaid import Audio, Engine, Image, InlaidError, Video
from inlaid.cli import app
from inlaid.config import EngineConfig
from inlaid.media import open_video
from inlaid.models.ernie.config import nested
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, reference_table, table
from tests.families import ernie
from tests.media.makers import make_video

PICTURE = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"
CLIP = "<|VIDEO_START|><|VIDEO_PLACEHOLDER|><|VIDEO_END|>"
LEVEL = 1 / 255 / 0.26  # One step of a byte, normalized.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    return SimpleNamespace(folder=folder, reference=ernie.write(folder))


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model.folder, precision="fp32", device="cpu") as engine:
        yield engine


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model.folder, tmp_path / "model")


def reference_processor(folder, font=font_roboto.Roboto, **grid):
    grid = {"patch_size": 5} | grid
    return transformers.Ernie4_5_VLMoeProcessor(
        transformers.Ernie4_5_VLMoeImageProcessorPil(size=ernie.IMAGE_AREA, **grid),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder, **ernie.TOKENS),
        transformers.Ernie4_5_VLMoeVideoProcessor(
            size=ernie.VIDEO_AREA, min_frames=4, max_frames=9, font=font, **grid
        ),
    )


def reference_inputs(processor, text, images=None, videos=(), rate=1, **options):
    if videos:
        options = {"fps": 2} | options
        options["videos"] = [np.stack(frames) for frames in videos]
        options["video_metadata"] = [VideoMetadata(len(frames), fps=rate) for frames in videos]
    return dict(processor(text=[text], images=images, return_tensors="pt", **options))


def prompt_of(engine, text, media):
    return engine._service.prompts.from_raw(text, media)


def patches_of(spans, frames=1):
    """As the reference's `pixel_values`, which repeat a frame that lacks a partner."""
    return torch.cat(
        [
            p
            for span in spans
            for p in (list(map(torch.from_numpy, span.payload.patchify())) * 2)[:frames]
        ]
    )


def frames_of(count, width, height):
    return [tiny.picture(width, height, seed) for seed in range(count)]


@pytest.mark.parametrize("size", [(640, 480), (97, 301), (45, 55), (1, 1), (257, 27), (3, 400)])
def test_pictures_are_prepared_as_by_transformers(model, engine, size):
    picture = tiny.picture(*size)
    expected = reference_inputs(reference_processor(model.folder), PICTURE, [picture])
    prompt = prompt_of(engine, PICTURE, [Image(picture)])
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert prompt.spans[0].payload.grid == tuple(expected["image_grid_thw"][0, 1:])
    assert largest_gap(patches_of(prompt.spans), expected["pixel_values"]) < 1e-5


@pytest.mark.parametrize(
    ("count", "options"),
    [(3, {}), (13, {}), (32, {}), (131, {}), (57, {"fps": 1}), (60, {"max_frames": 5})],
)
def test_video_is_sampled_and_stamped_as_by_transformers(model, engine, tmp_path, count, options):
    path = tmp_path / "clip.mp4"
    make_video(path, [np.array(frame) for frame in frames_of(count, 96, 64)], 10)
    with open_video(Video(path)) as clip:
        frames = [frame.image for frame in clip.frames(range(count))]
    processor = reference_processor(model.folder)
    expected = reference_inputs(processor, CLIP, None, [frames], rate=10, **options)
    prompt = prompt_of(engine, CLIP, [Video(path, **options)])
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert largest_gap(patches_of(prompt.spans, 2), expected["pixel_values_videos"]) < LEVEL


@pytest.mark.parametrize("variant", ["Roboto", "own font", "no stamp"])
def test_stamps_equal_transformers_to_the_pixel(folder, variant):
    """At a size that needs no resizing, and is large enough for an outline. Hours pass."""
    font = font_roboto.RobotoBlack if variant == "own font" else font_roboto.Roboto
    if variant == "own font":
        shutil.copy(font, folder / "Roboto-Regular.ttf")
    options = {"size": {"shortest_edge": 1, "longest_edge": 10**5}}
    options["draw_on_frames"] = variant != "no stamp"
    frames, rate = frames_of(3, 260, 200), 1 / 2345.67
    untouched = np.stack(frames)
    expected = reference_processor(folder, font).video_processor(
        videos=[np.stack(frames)], video_metadata=[VideoMetadata(3, fps=rate)], **options
    )
    processor = EngineConfig(folder, processor_options=options).family.processor
    spans = list(processor.expand(Video(frames, fps=rate)))
    assert largest_gap(patches_of(spans, 2), expected["pixel_values_videos"]) < 1e-5
    assert np.array_equal(np.stack(frames), untouched)


def test_published_sizes_are_the_processors_and_not_the_files(tmp_path):
    tiny.write_json(tmp_path / "config.json", **PUBLISHED["28B"])
    misleading = {"size": {"height": 224, "width": 224}, "max_pixels": 4_816_896}
    tiny.write_json(tmp_path / "preprocessor_config.json", **misleading)
    processor = EngineConfig(tmp_path).family.processor

    def tokens(item):
        return [span.length for span in processor.expand(item)]

    exact = tiny.picture(71 * 28, 87 * 28)
    assert tokens(Image(exact)) == [6177]
    assert 225 <= tokens(Image(exact, detail="low"))[0] <= 256
    assert tokens(Video(frames_of(3, 23, 13))) == [299, 299]
    assert tokens(Video(frames_of(1, 2000, 2000))) == [34 * 34]
    assert tokens(Video(frames_of(1, 30, 20), max_pixels=10 * 28**2))[0] <= 10
    assert tokens(Video(frames_of(9, 30, 20), max_frames=4, max_pixels=1)) == [1, 1]
    assert tokens(Video(frames_of(1, 9000, 1))) == [1196]


def mixed_prompt(folder, **grid):
    """Frames keep their size, as torchvision rounds otherwise. One video outlasts its sides."""
    pictures = [tiny.picture(150, 70, 1), tiny.picture(31, 44, 2)]
    videos = [frames_of(9, 20, 30), frames_of(2, 40, 30)]
    text = f"One {PICTURE} then {CLIP}{CLIP} and {PICTURE} so?"
    inputs = reference_inputs(reference_processor(folder, **grid), text, pictures, videos)
    return text, [Image(pictures[0]), *map(Video, videos), Image(pictures[1])], inputs


def gap_to(reference, reply, inputs, measure=largest_gap):
    return measure(table(reply), reference_table(reference, reply, **inputs))


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_several_items_match_transformers(model, backend, precision):
    text, media, inputs = mixed_prompt(model.folder)
    with Engine(model.folder, precision=precision, device="cpu") as engine:
        reply = engine.generate(text, media, **OBSERVED)
    if precision == "fp32":
        assert gap_to(model.reference, reply, inputs) < 2e-4
    else:
        assert gap_to(model.reference, reply, inputs, mean_kl) < 5e-3


def test_the_published_form_matches_transformers(model, folder):
    _, media, inputs = mixed_prompt(folder)
    ernie.publish(folder)
    parts = ["One ", media[0], " then ", *media[1:3], " and ", media[3], " so?"]
    with Engine(folder, precision="fp32") as engine:
        reply = engine.chat(parts, **OBSERVED)
    before, after = (
        reference_processor(folder).tokenizer.encode(t) for t in ("user: ", "assistant: ")
    )
    for name in ("input_ids", "mm_token_type_ids", "moe_mm_token_type_ids"):
        ends = [torch.tensor([ids]) * (name == "input_ids") for ids in (before, after)]
        inputs[name] = torch.cat([ends[0], inputs[name], ends[1]], dim=1)
    assert gap_to(model.reference, reply, inputs) < 2e-4


def test_mixed_types_and_a_stored_copy_of_the_tied_head_change_nothing(folder):
    """The PT models mix three types, and the Thinking model stores its head although it is tied."""
    ernie.publish(folder)
    path, replies = folder / "model.safetensors", []

    def as_published(name, tensor):
        if ".gate." in name or "moe_statics" in name:
            return tensor
        return tensor.half() if name.startswith("vision_model.") else tensor.bfloat16()

    mixed = {name: as_published(name, x) for name, x in load_file(path, backend="pread").items()}
    head = {"lm_head.weight": mixed["model.embed_tokens.weight"].clone()}
    for tensors in ({name: x.float() for name, x in mixed.items()}, mixed | head):
        save_file(tensors, path)
        with Engine(folder, precision="fp32", device="cpu") as engine:
            replies.append(table(engine.chat(ernie.media(), **OBSERVED)))
    assert largest_gap(*replies) < 1e-5


def test_without_the_temporal_stage_each_frame_has_its_tokens(model, folder, monkeypatch):
    text, media, _ = mixed_prompt(folder)
    ernie.publish(folder, use_temporal_conv=False)
    for kind in ("image", "video"):
        text = text.replace(f"{kind.upper()}_PLACEHOLDER", f"{kind}@placeholder")
    with Engine(folder, precision="fp32") as engine:
        reply, prompt = engine.generate(text, media, **OBSERVED), prompt_of(engine, text, media)

    # transformers lacks this variant: take its stage out, and pass videos as pictures in time.
    resampler = model.reference.model.resampler_model
    monkeypatch.setattr(resampler, "_temporal_slicing", lambda rows, _: rows)
    monkeypatch.setattr(resampler, "temporal_linear", torch.nn.Identity())
    ids = torch.tensor([prompt.token_ids])
    inputs = {
        "input_ids": ids,
        "pixel_values": patches_of(prompt.spans),
        "image_grid_thw": torch.tensor([[1, 10, 22], [9, 6, 4], [2, 6, 8], [1, 8, 6]]),
        "mm_token_type_ids": (ids == ernie.IDS["image_token_id"]).long(),
        "moe_mm_token_type_ids": torch.isin(ids, torch.tensor([*ernie.IDS.values()])).long(),
    }
    assert gap_to(model.reference, reply, inputs) < 2e-4


def test_another_shape_takes_expanded_ids_beside_any_tokenizer(tmp_path):
    text = {"use_bias": True, "mlp_layer_types": ["sparse", "dense", "sparse"]}
    text["moe_num_shared_experts"] = 1
    reference = ernie.write(tmp_path, text, {"spatial_merge_size": 1}, tie_word_embeddings=False)
    _, media, inputs = mixed_prompt(tmp_path, merge_size=1)
    tiny.tokenizer(special=[]).save_pretrained(tmp_path)
    with Engine(tmp_path, precision="fp32") as engine:
        reply = engine.generate(inputs["input_ids"][0].tolist(), media, **OBSERVED)
    assert gap_to(reference, reply, inputs) < 2e-4


def test_a_turn_ends_at_the_end_of_sentence_token(engine):
    token = tiny.START + ernie.SPECIAL.index("<|end_of_sentence|>")
    reply = engine.chat("Hello", logit_bias={token: 100}, max_tokens=5)
    assert (reply.finish_reason, reply.text, len(reply.token_ids)) == ("stop", "", 1)


def test_bad_requests_are_explained(engine):
    with pytest.raises(InlaidError, match="2 placeholders for 1 media"):
        engine.generate(PICTURE * 2, [Image(tiny.picture(40, 40))])
    with pytest.raises(InlaidError, match="takes no audio"):
        engine.chat([Audio(np.zeros(800, np.float32), sample_rate=8000)])


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"quantization_config": {"quant_method": "wint4"}}, {}, "quantized with 'wint4'"),
        ({"rope_scaling": {"type": "yarn"}}, {}, "'yarn' is not supported"),
        ({"rope_scaling": {"mrope_section": [4, 3, 2]}}, {}, "mrope_section"),
        ({"temporal_conv_size": 3}, {}, "in pairs, not 3"),
        ({"moe_num_experts": [5, 4]}, {}, "same for text and vision"),
        ({}, {"size": 224}, "size must be areas"),
        ({}, {"fps": 0}, "must be positive"),
    ],
)
def test_what_cannot_run_is_refused(folder, changes, options, cause):
    ernie.publish(folder, **changes)
    with pytest.raises(InlaidError, match=cause):
        Engine(folder, processor_options=options)


def test_paddles_layout_is_refused_before_its_shards_are_read(tmp_path):
    tiny.write_json(tmp_path / "config.json", **PUBLISHED["28B"])
    index = {"ernie.embed_tokens.weight": "model-00001-of-00012.safetensors"}
    tiny.write_json(tmp_path / "model.safetensors.index.json", weight_map=index)
    with pytest.raises(InlaidError, match="Paddle"):
        Engine(tmp_path)


# From copies of the published configs, and totals of the shards' headers, in kalcohol/accel-dse.
TENSORS_AND_VALUES = {"28B": (11_105, 29_399_294_336), "424B": (20_475, 423_526_285_184)}
COMMON = {
    "model_type": "ernie4_5_moe_vl",
    "vocab_size": 103_424,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "rope_scaling": {"type": "default", "mrope_section": [22, 22, 20]},
    "use_bias": False,
    "im_patch_id": 100_295,
    "moe_num_experts": [64, 64],
    "moe_layer_interval": 1,
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4},
}
PUBLISHED = {
    "28B": COMMON
    | {
        "hidden_size": 2560,
        "num_hidden_layers": 28,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "intermediate_size": 12_288,
        "tie_word_embeddings": True,
        "moe_intermediate_size": [1536, 512],
        "moe_k": 6,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [29, 28],
    },
    "424B": COMMON
    | {
        "hidden_size": 8192,
        "num_hidden_layers": 54,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "intermediate_size": 28_672,
        "tie_word_embeddings": False,
        "moe_intermediate_size": [3584, 1536],
        "moe_k": 8,
        "moe_layer_start_index": [3, 3],
        "moe_layer_end_index": [53, 53],
        "freq_allocation": 20,
    },
}


def published_shapes(config, dense_layers, shared_width):
    width, keys = config["hidden_size"], 128 * config["num_key_value_heads"]
    shapes = {}

    def add(name, *shape, bias=False):
        shapes.update({f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {}))

    def add_mlp(name, hidden):
        add(f"{name}.gate_proj", hidden, width)
        add(f"{name}.up_proj", hidden, width)
        add(f"{name}.down_proj", width, hidden)

    add("model.embed_tokens", 103_424, width)
    add("model.norm", width)
    if not config["tie_word_embeddings"]:
        add("lm_head", 103_424, width)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        add(f"{layer}.input_layernorm", width)
        add(f"{layer}.post_attention_layernorm", width)
        for name, outputs in {"q": width, "k": keys, "v": keys, "o": width}.items():
            add(f"{layer}.self_attn.{name}_proj", outputs, width)
        if index < dense_layers:
            add_mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        for expert in range(128):
            add_mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"][expert // 64])
        if shared_width:
            add_mlp(f"{layer}.mlp.shared_experts", shared_width)
        shapes[f"{layer}.mlp.gate.weight"] = shapes[f"{layer}.mlp.gate.weight_1"] = (width, 64)
        shapes[f"{layer}.mlp.moe_statics.e_score_correction_bias"] = (2, 64)

    add("vision_model.patch_embed.proj", 1280, 588)
    add("vision_model.ln", 1280, bias=True)
    block = {"norm1": (1280,), "norm2": (1280,), "attn.qkv": (3840, 1280)}
    block |= {"attn.proj": (1280, 1280), "mlp.fc1": (5120, 1280), "mlp.fc2": (1280, 5120)}
    for index in range(32):
        for name, shape in block.items():
            add(f"vision_model.blocks.{index}.{name}", *shape, bias=True)
    for stage, inputs in {"spatial": 5120, "temporal": 10_240}.items():
        for index, shape in {0: (5120, inputs), 2: (5120, 5120), 3: (5120,)}.items():
            add(f"model.resampler_model.{stage}_linear.{index}", *shape, bias=True)
    add("model.resampler_model.mlp", width, 5120, bias=True)
    add("model.resampler_model.after_norm", width)
    return shapes


@pytest.mark.parametrize(("name", "dense_layers", "shared"), [("28B", 1, 3072), ("424B", 3, 0)])
def test_published_configs_expect_the_published_tensors(tmp_path, name, dense_layers, shared):
    tiny.write_json(tmp_path / "config.json", **PUBLISHED[name])
    engine_config, stored = (
        EngineConfig(tmp_path),
        published_shapes(PUBLISHED[name], dense_layers, shared),
    )
    manifest, rename = engine_config.manifest, engine_config.family.rename
    wanted = {n: shape for n, shape in manifest.shapes.items() if n not in manifest.fallbacks}
    assert wanted == {rename(name): shape for name, shape in stored.items()}

    result = CliRunner().invoke(app, ["info", "-m", str(tmp_path), "--precision", "int8", "--json"])
    parameters = sum(map(math.prod, stored.values()))
    assert (len(stored), parameters) == TENSORS_AND_VALUES[name]
    assert 1 < json.loads(result.stdout)["memory_plan"]["weights"] / parameters < 1.1


def test_a_config_may_give_one_first_layer_for_both_banks_and_no_sections():
    """As that of the 424B for Paddle does."""
    short = PUBLISHED["424B"] | {"moe_layer_start_index": 3}
    del short["moe_layer_end_index"], short["rope_scaling"]
    assert nested(short) == nested(PUBLISHED["424B"])


def test_the_28b_fits_in_24_gigabytes_at_int4(tmp_path):
    tiny.write_json(tmp_path / "config.json", **PUBLISHED["28B"])
    plan = EngineConfig(tmp_path, "int4", "cpu", memory="23GB").plan  # With 1 GB for the runtime.
    assert plan.fits
    assert plan.context >= 8192
