import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata
from typer.testing import CliRunner

from inlaid import Audio, Engine, Image, InlaidError, Video
from inlaid.cli import app
from inlaid.config import EngineConfig
from inlaid.media import open_video
from inlaid.models.sizing import fit_to_grid
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, reference_table, table
from tests.families import qwen3_vl as family
from tests.families.qwen3_vl import END, IMAGE, PATCH, START, TOKEN_AREA, VIDEO, areas
from tests.media.makers import make_video

# Frames that need no resizing, which transformers would do with torchvision.
FRAMES = [[tiny.picture(48, 36, seed) for seed in (3, 4, 5)], [tiny.picture(24, 60, 6)] * 2]
PICTURES = [tiny.picture(200, 90, 1), tiny.picture(31, 50, 2)]
MEDIA = [Image(PICTURES[0]), Video(FRAMES[0]), Image(PICTURES[1]), Video(FRAMES[1])]
TEXT = f"See {START}{IMAGE}{END} and {START}{VIDEO}{END}{START}{IMAGE}{END}, then {VIDEO} So?"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_vl")
    return SimpleNamespace(folder=folder, reference=family.write(folder))


@pytest.fixture(scope="module")
def engine(checkpoint):
    with Engine(checkpoint.folder, precision="fp32", device="cpu") as engine:
        yield engine


def prompt_of(engine, text, media):
    return engine._service.prompts.from_raw(text, media)


def reference_inputs(text=TEXT, processor=None):
    return (processor or family.processor())(
        text=text,
        images=PICTURES,
        videos=[np.stack(frames) for frames in FRAMES],
        video_metadata=[VideoMetadata(total_num_frames=len(frames), fps=1) for frames in FRAMES],
        return_tensors="pt",
    )


def pixel_values(prompt, modality):
    canvases = [
        list(map(torch.from_numpy, span.payload.patchify()))
        for span in prompt.spans
        if span.modality == modality
    ]
    pairs = [torch.stack([frames[0], frames[-1]], dim=1) for frames in canvases]
    return torch.cat(pairs).unflatten(2, (3, -1)).transpose(1, 2).flatten(1)


def levels_apart(ours, theirs):
    level = 1 / 255 / torch.tensor(family.PIXELS["image_std"]).repeat_interleave(2 * PATCH**2)
    assert ours.shape == theirs.shape
    return float(((ours - theirs).abs() / level).max())


def assert_same_picture(prompt, expected):
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert levels_apart(pixel_values(prompt, "image"), expected["pixel_values"]) < 0.001


def gap_to(reference, reply, inputs):
    return largest_gap(table(reply), reference_table(reference, reply, **inputs))


@pytest.mark.parametrize("size", [(640, 480), (97, 301), (48, 48), (1, 1), (257, 27), (5, 90)])
def test_pictures_are_sized_as_by_transformers(engine, size):
    picture, text = tiny.picture(*size), f"a{START}{IMAGE}{END}b"
    expected = family.processor()(text=text, images=[picture], return_tensors="pt")
    assert_same_picture(prompt_of(engine, text, [Image(picture)]), expected)


def test_the_grid_is_transformers_at_the_published_limits():
    sides = np.exp(np.random.default_rng(0).uniform(0, 9.5, (5000, 2))).astype(int).tolist()
    for width, height in (size for size in sides if max(size) <= 200 * min(size)):
        expected = smart_resize(height, width, 32, 65_536, 16_777_216)[::-1]
        assert fit_to_grid((width, height), 32, 65_536, 16_777_216) == expected


@pytest.mark.parametrize("size", [(1, 5000), (9000, 2), (4000, 13)])
def test_a_sliver_stays_within_the_limit(engine, size):
    picture = tiny.picture(*size)
    spans = prompt_of(engine, IMAGE + VIDEO, [Image(picture), Video([picture])]).spans
    assert [span.length for span in spans] == [60, 75]


@pytest.mark.parametrize(
    "options",
    [
        {"size": areas(2, 12)},
        {"min_pixels": 200 * TOKEN_AREA, "max_pixels": 200 * TOKEN_AREA},
        {"resample": 2, "image_mean": [0.1, 0.2, 0.3]},
    ],
)
def test_processor_options_mean_what_they_do_in_transformers(checkpoint, options):
    picture = tiny.picture(170, 110)
    expected = family.processor(image=options)(text=IMAGE, images=[picture], return_tensors="pt")
    with Engine(checkpoint.folder, processor_options=options) as engine:
        assert_same_picture(prompt_of(engine, IMAGE, [Image(picture)]), expected)


@pytest.mark.parametrize(("allowed", "tokens"), [(0.1, 1), (3, 2), (12, 12), (10**6, 48)])
def test_max_pixels_only_lowers_the_limit(engine, allowed, tokens):
    picture, limit = tiny.picture(400, 300), int(allowed * TOKEN_AREA)
    media = [Image(picture, max_pixels=limit), Video([picture] * 2, max_pixels=limit)]
    image, video = prompt_of(engine, IMAGE + VIDEO, media).spans
    assert (image.length, video.length) == (tokens, 70 if allowed > 75 else tokens)


def test_low_detail_is_at_most_256_tokens(checkpoint):
    media = [Image(tiny.picture(240, 240), detail=detail) for detail in ("low", "high")]
    with Engine(checkpoint.folder, processor_options={"size": areas(4, 500)}) as engine:
        assert [span.length for span in prompt_of(engine, IMAGE * 2, media).spans] == [256, 400]


@pytest.mark.parametrize(
    ("count", "size", "item", "options"),
    [
        (3, (96, 64), {}, {}),
        (36, (96, 64), {}, {}),
        (131, (50, 70), {}, {}),
        (13, (8, 30), {}, {}),
        (61, (96, 64), {"fps": 1}, {}),
        (60, (96, 64), {"max_frames": 2}, {}),
        (9, (96, 64), {}, {"num_frames": 6, "fps": None}),
        (9, (96, 64), {}, {"cap_pixels_per_frame": True, "max_video_tokens": 12}),
    ],
)
def test_video_is_sampled_and_prompted_as_by_transformers(
    checkpoint, tmp_path, count, size, item, options
):
    path, text = tmp_path / "clip.mp4", f"Look: {START}{VIDEO}{END}What happens?"
    make_video(path, [tiny.picture(*size, seed) for seed in range(count)], 10)
    with open_video(Video(path)) as clip:
        frames = np.stack([frame.image for frame in clip.frames(range(count))])
    expected = family.processor(video=item | options)(
        text=text,
        videos=[frames],
        video_metadata=[VideoMetadata(total_num_frames=count, fps=10)],
        return_tensors="pt",
    )
    with Engine(checkpoint.folder, processor_options=options) as engine:
        prompt = prompt_of(engine, text, [Video(path, **item)])
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    # torchvision rounds otherwise than Pillow does, by a level at most in each direction.
    assert levels_apart(pixel_values(prompt, "video"), expected["pixel_values_videos"]) < 2.001


def test_frames_are_spaced_in_time_and_tell_their_own(engine, tmp_path):
    stamps = [0, 1, 2, 3, 4, 5, 6, 7, 30, 60, 61, 90]
    frames = [tiny.picture(24, 24, seed) for seed in stamps]
    make_video(tmp_path / "clip.mp4", frames, 10, stamps=stamps, bf=0)
    prompt = prompt_of(engine, VIDEO, [Video(tmp_path / "clip.mp4", max_frames=4)])
    assert engine._service.tokenizer.decode(prompt.token_ids) == "<1.5 seconds><7.5 seconds>"


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_several_items_match_transformers(checkpoint, backend, precision):
    inputs = reference_inputs()
    with Engine(checkpoint.folder, precision=precision, device="cpu") as engine:
        assert_same_picture(prompt_of(engine, TEXT, MEDIA), inputs)
        reply = engine.generate(TEXT, MEDIA, **OBSERVED)
    expected = reference_table(checkpoint.reference, reply, **inputs)
    if precision == "fp32":
        assert largest_gap(table(reply), expected) < 2e-4
    else:
        assert mean_kl(table(reply), expected) < 1e-3


def test_a_picture_of_many_slices_matches_transformers(checkpoint):
    picture, size = tiny.picture(330, 210), {"size": areas(4, 500)}
    inputs = family.processor(image=size)(text=f"a{IMAGE}b", images=[picture], return_tensors="pt")
    with Engine(checkpoint.folder, precision="fp32", processor_options=size) as engine:
        reply = engine.generate(f"a{IMAGE}b", [Image(picture)], **OBSERVED)
    assert gap_to(checkpoint.reference, reply, inputs) < 2e-4


def test_every_form_of_the_prompt_gives_the_same_ids(engine):
    expected, tokenizer = reference_inputs()["input_ids"][0].tolist(), engine._service.tokenizer
    for prompt in (tokenizer.encode(TEXT), expected, tokenizer.decode(expected, True)):
        assert prompt_of(engine, prompt, MEDIA).token_ids == expected


def test_chat_matches_transformers(checkpoint, engine):
    parts = [{"type": item.modality} for item in MEDIA] + [{"type": "text", "text": "Why?"}]
    text = family.processor().apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, add_vision_id=True
    )
    reply = engine.chat([*MEDIA, "Why?"], template_options={"add_vision_id": True}, **OBSERVED)
    assert gap_to(checkpoint.reference, reply, reference_inputs(text)) < 2e-4


def test_the_published_layout_matches_transformers(tmp_path):
    reference = family.write_model(tmp_path, tie_word_embeddings=True)
    config = json.loads((tmp_path / "config.json").read_text())
    text, vision = config["text_config"], config["vision_config"]
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "tie_word_embeddings": True}
    text["rope_scaling"] = rope | {"mrope_interleaved": True}
    del vision["rope_parameters"]
    vision["model_type"] = "qwen3_vl"
    tiny.write_json(tmp_path / "config.json", **config)
    tiny.tokenizer(family.SPECIAL, None).save_pretrained(tmp_path)
    for name, size in [("preprocessor", areas(4, 60)), ("video_preprocessor", areas(8, 150))]:
        tiny.write_json(tmp_path / f"{name}_config.json", size=size, **family.PIXELS)
    with Engine(tmp_path, precision="fp32") as engine:
        reply = engine.generate(TEXT, MEDIA, **OBSERVED)
    assert gap_to(reference, reply, reference_inputs()) < 2e-4


@pytest.mark.parametrize(
    "vision",
    [
        {"deepstack_visual_indexes": []},
        {"deepstack_visual_indexes": [3, 8, 1, 0, 2]},
        {"spatial_merge_size": 3, "temporal_patch_size": 3, "patch_size": 4},
    ],
)
def test_a_bare_model_with_any_tokenizer_takes_expanded_ids(tmp_path, vision):
    reference = family.write_model(tmp_path, vision)
    tiny.tokenizer(["<|im_start|>", "<|im_end|>"]).save_pretrained(tmp_path)
    tower = reference.config.vision_config
    plain = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": tower.patch_size}
    plain |= {
        "merge_size": tower.spatial_merge_size,
        "temporal_patch_size": tower.temporal_patch_size,
    }
    processor = family.processor(
        image=plain | {"size": areas(64, 16_384)}, video=plain | {"size": areas(4, 24_576)}
    )
    inputs = processor(
        text=f"a{IMAGE}b{VIDEO}c",
        images=PICTURES[1:],
        videos=[np.stack(FRAMES[0])],
        video_metadata=[VideoMetadata(total_num_frames=3, fps=1)],
        return_tensors="pt",
    )
    with Engine(tmp_path, precision="fp32") as engine:
        reply = engine.generate(inputs["input_ids"][0].tolist(), [MEDIA[2], MEDIA[1]], **OBSERVED)
    assert gap_to(reference, reply, inputs) < 2e-4


@pytest.mark.parametrize(
    ("prompt", "media", "cause"),
    [
        (IMAGE * 2, MEDIA[:1], "2 placeholders for 1 media"),
        ("a", MEDIA[1:2], "0 placeholders for 1 media"),
        (VIDEO, MEDIA[:1], "not in the order of the media"),
        ("a", [Audio(np.zeros(800), sample_rate=8000)], "takes no audio"),
        (IMAGE * 20, MEDIA[:1] * 20, "too long.*context holds 1,024.*less detail"),
    ],
)
def test_a_bad_prompt_is_refused(engine, prompt, media, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.generate(prompt, media)


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model_type": "qwen2_vl"}, {}, "'qwen2_vl', which is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quantized with 'hqq'"),
        ({"vision_config": family.VISION | {"in_channels": 1}}, {}, "only RGB"),
        ({"vision_config": family.VISION | {"num_heads": 2}}, {}, "multiple of 4"),
        ({"vision_config": family.VISION | {"out_hidden_size": 8}}, {}, "out_hidden_size is 8"),
        ({}, {"size": 512}, "longest_edge"),
        ({}, {"size": {"height": 512}}, "longest_edge"),
        ({}, {"fps": 0}, "fps must be a positive number"),
    ],
)
def test_a_bad_config_is_refused(checkpoint, tmp_path, config, options, cause):
    folder = shutil.copytree(checkpoint.folder, tmp_path / "model")
    tiny.write_json(folder / "config.json", **config)
    with pytest.raises(InlaidError, match=cause):
        Engine(folder, processor_options=options)


# Width, MLP width, layers, heads; the same for the tower; deepstack; whether the head is tied.
PUBLISHED = {
    "2B": ((2048, 6144, 28, 16), (1024, 4096, 24, 16), [5, 11, 17], True),
    "8B": ((4096, 12_288, 36, 32), (1152, 4304, 27, 16), [8, 16, 24], False),
}


def write_published(folder, name):
    text, tower, deepstack, tied = PUBLISHED[name]
    sizes = "hidden_size", "intermediate_size"
    tiny.write_json(
        folder / "config.json",
        model_type="qwen3_vl",
        tie_word_embeddings=tied,
        text_config={
            **dict(zip((*sizes, "num_hidden_layers", "num_attention_heads"), text, strict=True)),
            "model_type": "qwen3_vl_text",
            "num_key_value_heads": 8,
            "head_dim": 128,
            "vocab_size": 151_936,
            "max_position_embeddings": 262_144,
            "rope_theta": 5_000_000,
            "rope_scaling": {
                "mrope_interleaved": True,
                "mrope_section": [24, 20, 20],
                "rope_type": "default",
            },
        },
        vision_config={
            **dict(zip((*sizes, "depth", "num_heads"), tower, strict=True)),
            "model_type": "qwen3_vl",
            "deepstack_visual_indexes": deepstack,
            "out_hidden_size": text[0],
            "num_position_embeddings": 2304,
            "patch_size": 16,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        },
    )
    limits = {"preprocessor": (65_536, 16_777_216), "video_preprocessor": (4096, 25_165_824)}
    for kind, (least, most) in limits.items():
        size = {"shortest_edge": least, "longest_edge": most}
        tiny.write_json(folder / f"{kind}_config.json", size=size)


def published_shapes(name):
    (width, hidden, layers, heads), (narrow, inner, depth, _), _, tied = PUBLISHED[name]
    text = {"embed_tokens": (151_936, width), "norm": (width,)}
    for i in range(layers):
        layer = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (heads * 128, width),
            "self_attn.k_proj": (1024, width),
            "self_attn.v_proj": (1024, width),
            "self_attn.o_proj": (width, heads * 128),
            "self_attn.q_norm": (128,),
            "self_attn.k_norm": (128,),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }
        text |= {f"layers.{i}.{key}": shape for key, shape in layer.items()}
    tower = {"patch_embed.proj": (narrow, 3, 2, 16, 16)}
    for i in range(depth):
        block = {
            "norm1": (narrow,),
            "norm2": (narrow,),
            "attn.qkv": (3 * narrow, narrow),
            "attn.proj": (narrow, narrow),
            "mlp.linear_fc1": (inner, narrow),
            "mlp.linear_fc2": (narrow, inner),
        }
        tower |= {f"blocks.{i}.{key}": shape for key, shape in block.items()}
    for merger in ["merger", *(f"deepstack_merger_list.{i}" for i in range(3))]:
        tower[f"{merger}.norm"] = (narrow if merger == "merger" else 4 * narrow,)
        tower[f"{merger}.linear_fc1"] = (4 * narrow, 4 * narrow)
        tower[f"{merger}.linear_fc2"] = (width, 4 * narrow)
    return {
        **{f"model.language_model.{key}.weight": shape for key, shape in text.items()},
        **{f"model.visual.{key}.weight": shape for key, shape in tower.items()},
        **{f"model.visual.{key}.bias": shape[:1] for key, shape in tower.items()},
        "model.visual.pos_embed.weight": (2304, narrow),
        **({} if tied else {"lm_head.weight": (151_936, width)}),
    }


@pytest.mark.parametrize("name", PUBLISHED)
def test_full_size_expects_the_published_tensors(tmp_path, name):
    write_published(tmp_path, name)
    engine_config, published = EngineConfig(tmp_path), published_shapes(name)
    manifest = engine_config.manifest
    needed = {key: shape for key, shape in manifest.shapes.items() if key not in manifest.fallbacks}
    assert needed == {engine_config.family.rename(key): shape for key, shape in published.items()}

    result = CliRunner().invoke(app, ["info", "-m", str(tmp_path), "--json", "--memory", "80GiB"])
    plan = json.loads(result.stdout)["memory_plan"]
    assert plan["weights"] > sum(map(math.prod, published.values()))
    assert (plan["fits"], plan["context"]) == (True, 262_144)


def test_a_small_budget_keeps_no_room_for_a_picture_that_overflows_its_context(tmp_path):
    write_published(tmp_path, "2B")
    small, large = (EngineConfig(tmp_path, "int8", memory=size).plan for size in ("5GiB", "16GiB"))
    assert small.fits
    assert 4096 < small.context < 16_384 < large.context
    # The tower's input, queries, keys and values, for a picture that fills the context.
    assert small.context * 4 * 4 * 1024 * 4 < small.working < large.working / 2
