"""What is right passes: each family, in each layout, with each flag."""

import json

import pytest
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.families import aria, ernie
from tests.media.makers import make_video
from tests.models import test_aria, test_inkling
from tests.prompt.test_sentencepiece import KINDS, write_model

MODALITIES = {
    "aria": ["image"],
    "ernie": ["image", "video"],
    "gemma4": ["image", "video", "audio"],
    "granite": [],
    "idefics3": ["image", "video"],
    "inkling": ["image", "audio"],
    "llama": [],
    "qwen2": [],
    "qwen3": [],
    "qwen3_5": ["image", "video"],
    "qwen3_vl": ["image", "video"],
    "smolvlm": ["image", "video"],
}


def assert_agrees(result):
    assert result.status == 0, (result.err, [s for s in result.stages if not s["agrees"]])
    assert result.stages


def rewrite_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path, backend="pread")), path)


@pytest.mark.parametrize("family", MODALITIES)
def test_every_stage_of_every_modality_agrees(verify, checkpoint, family):
    folder = checkpoint(family)
    result = verify(folder)
    assert_agrees(result)
    expected = [("text", "tokens"), ("text", "logits")]
    for modality in MODALITIES[family]:
        media = "features" if modality == "audio" else "pixels"
        expected += [(modality, stage) for stage in ("tokens", media, "encoder", "logits")]
    assert [(stage["input"], stage["stage"]) for stage in result.stages] == expected
    assert (result.stages[-1]["measure"], result.stages[-1]["bound"]) == (
        "largest logprob gap",
        0.002,
    )


def publish_aria(folder):
    config = test_aria.published_config(aria.TEXT, aria.VISION, aria.QUERIES, legacy=True)
    config |= {"image_token_index": aria.IMAGE, "auto_map": {"AutoConfig": "theirs.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    rewrite_tensors(
        folder,
        lambda all: {test_aria.legacy_name(n): x for n, x in all.items() if "post_layern" not in n},
    )


def publish_ernie(folder):
    """With SentencePiece alone, and no token for video."""
    ernie.publish(folder, auto_map={"AutoConfig": "theirs.Config"})
    added = {str(tiny.START + i): token for i, token in enumerate(ernie.SPECIAL)}
    added[str(ernie.IDS["video_token_id"])] = "<|unused|>"
    write_model(
        folder,
        KINDS["ernie"] | {"vocab_size": tiny.START, "byte_fallback": False},
        added_tokens_decoder={i: {"content": t, "special": True} for i, t in added.items()},
        tokenizer_class="Ernie4_5_VLTokenizer",
        auto_map={"AutoTokenizer": ["theirs.Tokenizer", None]},
    )


@pytest.mark.parametrize(
    ("family", "publish"),
    [
        ("aria", publish_aria),
        ("ernie", publish_ernie),
        ("inkling", test_inkling.rewrite_as_published),
    ],
)
def test_published_layouts_agree_in_bf16_and_are_left_alone(verify, checkpoint, family, publish):
    publish(folder := checkpoint(family))
    rewrite_tensors(folder, lambda all: {name: x.bfloat16() for name, x in all.items()})
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert_agrees(verify(folder))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_wide_tensors_among_narrow_ones_are_not_rounded(verify, checkpoint):
    rewrite_tensors(
        folder := checkpoint("llama"),
        lambda all: {name: x if "norm" in name else x.bfloat16() for name, x in all.items()},
    )
    assert_agrees(verify(folder))


def test_the_default_precision_is_held_to_its_kl(verify, checkpoint):
    result = verify(checkpoint("smolvlm"), precision="auto", as_json=False)
    lines = result.out.splitlines()
    assert (result.status, len(lines)) == (0, 10)
    assert lines[1].split()[:4] == ["ok", "logits", "mean", "KL"]
    assert "(bound 0.01)" in lines[1]


@pytest.mark.parametrize("family", ["aria", "ernie", "inkling", "qwen3_vl", "smolvlm"])
@pytest.mark.parametrize(
    "flags",
    [("--detail", "low", "--fps", 3), ("--max-pixels", 1400, "--max-frames", 3)],
    ids=["low", "limits"],
)
def test_files_agree_under_the_media_flags(verify, checkpoint, tmp_path, family, flags):
    files = [tmp_path / "photo.png"]
    tiny.picture(333, 217).save(files[0])
    if "video" in MODALITIES[family]:
        files.append(tmp_path / "unsteady.mp4")
        stamps = [0, 1, 2, 3, 4, 5, 6, 7, 13, 20, 21, 30]
        make_video(files[1], [tiny.picture(96, 64, s) for s in stamps], 10, stamps=stamps, bf=0)
    result = verify(checkpoint(family), *files, *flags)
    assert_agrees(result)
    assert {stage["input"] for stage in result.stages} == set(map(str, files))


def test_tiles_agree_when_split_or_limited(verify, checkpoint):
    assert_agrees(verify(checkpoint("smolvlm"), "--max-pixels", 2 * tiny.TILE**2))
    folder = checkpoint("aria")
    tiny.write_json(folder / "preprocessor_config.json", split_image=True, max_image_size=490)
    assert_agrees(verify(folder))


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_model_without_a_template_continues_plain_text(verify, checkpoint, family):
    ((folder := checkpoint(family)) / "chat_template.jinja").unlink()
    assert_agrees(verify(folder))
