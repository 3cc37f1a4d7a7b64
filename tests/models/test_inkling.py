import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inlaid import Audio, Engine, Image, InlaidError, Video
from inlaid.config import EngineConfig
from inlaid.models.inkling import dmel, patchify
from inlaid.models.inkling.sound import Dmel
from inlaid.prompt import read_tools
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, reference_table, table
from tests.driving import dictated
from tests.families import inkling
from tests.models.test_published import under, values_in

AS_TRANSFORMERS = {"rescale_image_frac": None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inkling")
    inkling.write(folder)
    return folder


def reference_processor(patch_size=40, **audio):
    return transformers.InklingProcessor(
        transformers.InklingFeatureExtractor(**audio),
        transformers.InklingImageProcessor(size={"height": patch_size, "width": patch_size}),
        tiny.tokenizer(inkling.SPECIAL),
    )


def rewrite_as_published(folder):
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    text["dense_intermediate_size"] = text["intermediate_size"]
    for theirs, published in [
        ("moe_intermediate_size", "intermediate_size"),
        ("conv_kernel_size", "sconv_kernel_size"),
        ("max_position_embeddings", "model_max_length"),
    ]:
        text[published] = text.pop(theirs)
    del text["layer_types"], text["mlp_layer_types"]
    text["dense_mlp_idx"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors", backend="pread")
    tensors["model.llm.unembed.weight"] = tensors["model.llm.unembed.weight"][
        : text["unpadded_vocab_size"]
    ]
    save_file(tensors | {"model.mtp.layers.0.weight": torch.ones(1)}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("published", "vision"),
    [(False, {"patch_size": 40, "n_layers": 4}), (True, {"patch_size": 12, "n_layers": 2})],
)
def test_pictures_and_sound_match_transformers(tmp_path, backend, published, vision):
    reference = inkling.write(tmp_path, vision)
    if published:
        rewrite_as_published(tmp_path)
    pictures, clips = (
        [tiny.picture(120, 50, 1), tiny.picture(33, 90, 2)],
        [inkling.sound(20_001), inkling.sound(900, 1)],
    )
    text = (
        "<|unused_200054|>and<|unused_200053|><|unused_200053|>then a long way on<|unused_200054|>?"
    )
    inputs = reference_processor(vision["patch_size"])(
        text=text, images=pictures, audio=clips, sampling_rate=16_000, return_tensors="pt"
    )
    media = [Image(pictures[0]), *(Audio(c, sample_rate=16_000) for c in clips), Image(pictures[1])]
    with Engine(
        tmp_path, precision="fp32", device="cpu", processor_options=AS_TRANSFORMERS
    ) as engine:
        reply = engine.generate(text, media, **OBSERVED)
        assert (
            engine.generate(inputs["input_ids"][0], media, **OBSERVED).token_ids == reply.token_ids
        )
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    assert largest_gap(table(reply), reference_table(reference, reply, **inputs)) < 2e-4


def test_the_default_precision_stays_close(tmp_path):
    reference, prompt = inkling.write(tmp_path), tiny.token_ids(90)
    with Engine(tmp_path, device="cpu") as engine:
        reply = engine.generate(prompt, **OBSERVED)
    assert mean_kl(table(reply), reference_table(reference, reply, prompt)) < 0.01


def test_a_long_sequence_holds_only_its_window(folder):
    with Engine(folder) as engine:
        pool, held = engine._core.scheduler.windows.pool, []
        for _ in engine.stream("x" * 500, max_tokens=200, ignore_eos=True):
            held.append(pool.size - pool.available)
    assert 0 < max(held) <= 2


@pytest.mark.parametrize("size", [(80, 40), (75, 53), (1, 1), (39, 121)])
def test_patches_are_transformers_in_bf16(size):
    picture = tiny.picture(*size)
    theirs = reference_processor().image_processor(picture, return_tensors="pt")["pixel_values"]
    ours = patchify(np.array(picture), **AS_TRANSFORMERS)
    torch.testing.assert_close(torch.from_numpy(ours), theirs, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "options", "count"),
    [
        ((640, 480), {}, 792),
        ((640, 480), AS_TRANSFORMERS, 204),
        ((1500, 100), {}, 4 * 52),
        ((3000, 10), {}, 76),
        ((640, 480), {"rescale_image_frac": 0.5, "rescale_image_max_upscaled_long_edge": None}, 54),
    ],
)
def test_rescaling(size, options, count):
    assert patchify(tiny.picture(*size), **options).shape == (count, 2, 40, 40, 3)


@pytest.mark.parametrize(
    "options",
    [{}, {"n_fft": 2048}, {"audio_token_duration_s": 0.02, "window_size_multiplier": 1.25}],
)
def test_levels_are_transformers(options):
    samples = inkling.sound(230_001)
    theirs = reference_processor(**options)(
        text="<|unused_200053|>", audio=[samples], sampling_rate=16_000, return_tensors="pt"
    )["audio_input_ids"][0]
    differences = (torch.from_numpy(dmel(samples, **options)) - theirs).abs()
    # transformers works in fp32, so a value on a boundary may fall either way.
    assert differences.max() <= 1
    assert differences.sum() <= 2


def test_levels_do_not_depend_on_how_samples_arrive():
    samples = inkling.sound(500_000)
    blocks = Dmel().blocks(np.split(samples, [1, 777, 204_800, 204_801]))
    assert np.array_equal(np.concatenate(list(blocks)), dmel(np.stack([samples, samples])))
    assert [dmel(samples[:count]).shape for count in (0, 1, 800, 801)] == [
        (n, 80) for n in (0, 1, 1, 2)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"patch_size": 0},
        {"patch_size": 8},
        {"rescale_image_frac": float("nan")},
        {"rescale_image_frac": 0.5},
        {"rescale_image_max_upscaled_long_edge": 0},
        {"audio_token_duration_s": 0.00001},
        {"window_size_multiplier": -1},
        {"n_fft": 100},
        {"n_mels": 40},
        {"num_dmel_bins": 17},
        {"dmel_min_value": 3},
    ],
)
def test_a_bad_option_is_named(folder, options):
    with pytest.raises(InlaidError, match=next(iter(options))):
        Engine(folder, processor_options=options)


def test_requests_that_cannot_be_served(folder):
    picture = tiny.picture(600, 600)
    with Engine(folder) as engine:
        with pytest.raises(InlaidError, match="takes no video"):
            engine.chat([Video([picture])])
        with pytest.raises(InlaidError, match="2 placeholders for 1 media"):
            engine.generate([inkling.IMAGE] * 2, [Image(picture, max_pixels=4000)])
        with pytest.raises(InlaidError, match="too long"):
            engine.chat([Image(picture)])
        assert (
            engine.chat([Image(picture, detail="low")], max_tokens=1).prompt_tokens == 26 * 26 + 4
        )


def test_a_reply_of_several_messages(folder):
    written = (
        "<|content_thinking|>Hm<|end_message|><|message_model|><|content_text|>On it<|end_message|>"
        '<|message_model|>oven<|content_invoke_tool_json|>{"name":"oven","args":{}}<|end_message|>'
    )
    tools = [{"type": "function", "function": {"name": "oven"}}]
    with Engine(folder) as engine:
        reply = dictated(engine, written, read_tools(tools, None))
        forced = dictated(engine, "No.", read_tools(tools, "required"))
        shaped = dictated(engine, written, read_tools(None, None), schema={"const": 7})
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm", "On it", "tool_calls")
    assert [r.tool_calls[0]["function"] for r in (reply, forced)] == [
        {"name": "oven", "arguments": "{}"}
    ] * 2
    assert (forced.text, shaped.reasoning, shaped.text) == ("", "Hm", "7")


def published_config(width, layers, heads, near_kv_heads, dense_width, expert_width):
    return {
        "model_type": "inkling_mm_model",
        "eos_token_id": 200006,
        "text_config": {
            "hidden_size": width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "swa_num_attention_heads": heads,
            "swa_num_key_value_heads": near_kv_heads,
            "local_layer_ids": [i for i in range(layers) if i % 6 != 5],
            "log_scaling_n_floor": 128000,
            "sconv_kernel_size": 4,
            "model_max_length": 1048576,
            "dense_mlp_idx": 2,
            "dense_intermediate_size": dense_width,
            "intermediate_size": expert_width,
            "unpadded_vocab_size": 200058,
        },
        "vision_config": {
            "patch_size": 40,
            "temporal_patch_size": 2,
            "n_layers": 4,
            "decoder_dmodel": width,
        },
        "audio_config": {"n_mel_bins": 80, "mel_vocab_size": 16, "decoder_dmodel": width},
    }


# The tensors and values in each checkpoint's files, as public records of their headers state them.
PUBLISHED = {
    (6144, 66, 64, 16, 24576, 3072): (1552, 952_377_623_626),
    (4096, 42, 32, 8, 16384, 2048): (1048, 265_956_439_090),
}


@pytest.mark.parametrize("sizes", PUBLISHED)
def test_the_published_models_ask_for_the_published_tensors(tmp_path, sizes):
    width, layers, heads, near_kv_heads, dense, expert = sizes
    expected = {f"llm.{name}.weight": (201024, width) for name in ("embed", "unembed")}
    expected |= {
        f"{name}.weight": (width,)
        for name in ("llm.embed_norm", "llm.norm", "visual.final_norm", "audio.final_norm")
    }
    expected["audio.encoder.weight"] = (1280, width)
    for i, shape in enumerate([(128, 75), (320, 512), (4800, 5120), (width, 9600)]):
        expected[f"visual.layers.linear_{i}.weight"] = shape
        expected |= {f"visual.layers.norm_{i}.weight": shape[:1]} if i < 3 else {}
    for i in range(layers):
        kv, extent = (8 * 128, 1024) if i % 6 == 5 else (near_kv_heads * 128, 512)
        own = {f"{name}_norm.weight": (width,) for name in ("attn", "mlp")}
        own |= {f"attn.{name}_norm.weight": (128,) for name in "qk"}
        own |= {f"attn.{name}_sconv.weight": (kv, 1, 4) for name in "kv"}
        own |= {f"{name}_sconv.weight": (width, 1, 4) for name in ("attn", "mlp")}
        own |= {f"attn.w{name}_dv.weight": (kv, width) for name in "kv"}
        own |= {
            "attn.wq_du.weight": (heads * 128, width),
            "attn.wr_du.weight": (heads * 16, width),
            "attn.wo_ud.weight": (width, heads * 128),
            "attn.rel_logits_proj.proj": (16, extent),
        }
        mlp = {
            "w13_dn.weight": (2 * dense, width),
            "w2_md.weight": (width, dense),
            "global_scale": (1,),
        }
        if i >= 2:
            mlp = {"gate.weight": (258, width), "gate.bias": (256,), "gate.global_scale": (1,)}
            for prefix, count in ("experts.", 256), ("shared_experts.shared_", 2):
                mlp[f"{prefix}w13_weight"] = (count, 2 * expert, width)
                mlp[f"{prefix}w2_weight"] = (count, width, expert)
        own |= {f"mlp.{name}": shape for name, shape in mlp.items()}
        expected |= {f"llm.layers.{i}.{name}": shape for name, shape in own.items()}

    tiny.write_json(tmp_path / "config.json", **published_config(*sizes))
    engine_config = EngineConfig(tmp_path, precision="int8", memory="2TB")
    assert engine_config.manifest.shapes == {
        f"model.{name}": shape for name, shape in expected.items()
    }
    assert engine_config.plan.fits
    assert engine_config.plan.weights == pytest.approx(
        sum(map(np.prod, expected.values())), rel=0.01
    )


@pytest.mark.parametrize("sizes", PUBLISHED)
def test_all_that_is_stored_is_asked_for_but_the_draft_head(tmp_path, sizes):
    """The head has eight dense layers, two of them without a window. Each also has two norms and a
    matrix that joins two rows."""
    published, width = published_config(*sizes), sizes[0]
    tiny.write_json(tmp_path / "config.json", **published)
    config = EngineConfig(tmp_path)
    wanted = config.manifest.shapes
    head = {}
    for i in range(8):
        attention = under(wanted, f"model.llm.layers.{5 if i in (1, 3) else 0}.attn.")
        layer = under(wanted, "model.llm.layers.0.")
        layer |= {f"attn.{name}": shape for name, shape in attention.items()}
        own = {f"transformer_block.{name}": shape for name, shape in layer.items()}
        own |= {f"{name}_norm.weight": (width,) for name in ("embed", "hidden")}
        own["input_proj.weight"] = (width, 2 * width)
        head |= {f"model.mtp.layers.{i}.{name}": shape for name, shape in own.items()}
    stored = wanted | head
    assert (len(stored), values_in(stored)) == PUBLISHED[sizes]
    assert set(map(config.family.rename, head)) == {None}


def test_variants_are_refused_and_a_tower_can_be_off(tmp_path):
    config = published_config(4096, 2, 32, 8, 64, 64)
    config["audio_config"]["decoder_dmodel"] = None
    tiny.write_json(tmp_path / "config.json", **config)
    assert list(EngineConfig(tmp_path).family.processor.placeholders) == ["image"]
    tiny.write_json(tmp_path / "hf_quant_config.json")
    with pytest.raises(InlaidError, match="quantized"):
        EngineConfig(tmp_path)
    tiny.write_json(tmp_path / "config.json", model_type="inkling2")
    with pytest.raises(InlaidError, match="'inkling2', which is not supported"):
        EngineConfig(tmp_path)
