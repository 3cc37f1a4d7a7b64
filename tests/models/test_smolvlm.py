import numpy as np
import pytest
import torch
import transformers
from num2words import num2words
from transformers.video_utils import VideoMetadata

from inlaid import Engine, Image, InlaidError, Video
from inlaid.media import open_video
from inlaid.models.smolvlm.processor import in_words
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, reference_table, table
from tests.media.makers import make_video


@pytest.fixture(scope="module")
def processor(smolvlm):
    processor = transformers.AutoProcessor.from_pretrained(smolvlm.folder)
    processor.image_processor = transformers.SmolVLMImageProcessorPil.from_pretrained(
        smolvlm.folder
    )
    return processor


def prompt_of(engine, text, media):
    return engine._service.prompts.from_raw(text, media)


def tiles_of(prompt):
    """As the reference's `pixel_values`."""
    tiles = [torch.from_numpy(span.payload.patchify(tiny.TILE)) for span in prompt.spans]
    return torch.stack(tiles).view(1, -1, 3, tiny.TILE, tiny.TILE)


def assert_same_input(prompt, expected, resizes_by_torchvision=0):
    """torchvision rounds otherwise than Pillow does, by a level at most in each resize."""
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    level = 1 / 255 / torch.tensor([0.3, 0.2, 0.4])[:, None, None]
    gaps = (tiles_of(prompt) - expected["pixel_values"]).abs() / level
    assert gaps.max() < resizes_by_torchvision + 0.001


@pytest.mark.parametrize(
    "size", [(640, 480), (97, 301), (144, 144), (1, 1), (257, 27), (3, 400), (150, 101)]
)
@pytest.mark.parametrize("detail", [None, "low"])
def test_pictures_are_tiled_as_by_transformers(engine, processor, size, detail):
    picture = tiny.picture(*size)
    expected = processor(
        text="a\n<image>\nb", images=[picture], do_image_splitting=not detail, return_tensors="pt"
    )
    assert_same_input(prompt_of(engine, "a\n<image>\nb", [Image(picture, detail=detail)]), expected)


@pytest.mark.parametrize(
    "options",
    [{"size": {"longest_edge": 100}}, {"do_image_splitting": False}, {"do_resize": False}],
)
def test_processor_options_mean_what_they_do_in_transformers(smolvlm, processor, options):
    picture = tiny.picture(170, 110)
    expected = processor(text="<image>", images=[picture], return_tensors="pt", **options)
    with Engine(smolvlm.folder, processor_options=options) as engine:
        assert_same_input(prompt_of(engine, "<image>", [Image(picture)]), expected)


@pytest.mark.parametrize(("tiles_allowed", "spans"), [(0.1, 1), (3.9, 1), (4, 5), (8, 5), (9, 10)])
def test_max_pixels_bounds_the_tiles(engine, tiles_allowed, spans):
    item = Image(tiny.picture(400, 300), max_pixels=int(tiles_allowed * tiny.TILE**2))
    assert len(prompt_of(engine, "<image>", [item]).spans) == spans


@pytest.mark.parametrize(
    ("count", "options"), [(23, {}), (131, {}), (41, {"fps": 0.5}), (60, {"max_frames": 2})]
)
def test_video_is_sampled_and_prompted_as_by_transformers(
    engine, processor, tmp_path, count, options
):
    path = tmp_path / "clip.mp4"
    make_video(path, [np.array(tiny.picture(96, 64, seed)) for seed in range(count)], 10)
    with open_video(Video(path)) as clip:
        frames = np.stack([np.array(frame.image) for frame in clip.frames(range(count))])
    expected = processor(
        text="Look: <video>What happens?",
        videos=[[frames]],
        video_metadata=[VideoMetadata(total_num_frames=count, fps=10, duration=count / 10)],
        do_sample_frames=True,
        fps=options.get("fps", 1),
        num_frames=options.get("max_frames", 6),
        return_tensors="pt",
    )
    prompt = prompt_of(engine, "Look: <video>What happens?", [Video(path, **options)])
    assert_same_input(prompt, expected, resizes_by_torchvision=2)


def test_frames_are_counted_in_the_references_words():
    assert all(in_words(number) == num2words(number) for number in range(3000))


@pytest.mark.parametrize("kind", ["smolvlm", "idefics3"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_several_items_match_transformers(tmp_path, backend, kind, precision):
    reference = tiny.smolvlm(tmp_path, kind)
    text = "<image>and<image>then<video>so?"
    media = [
        Image(tiny.picture(200, 90, 1)),
        Image(tiny.picture(50, 60, 2), detail="low"),
        Video([tiny.picture(64, 48, seed) for seed in (3, 4)]),
    ]
    with Engine(tmp_path, precision=precision, device="cpu") as engine:
        reply, prompt = engine.generate(text, media, **OBSERVED), prompt_of(engine, text, media)
    expected = reference_table(reference, reply, prompt.token_ids, pixel_values=tiles_of(prompt))
    if precision == "fp32":
        assert largest_gap(table(reply), expected) < 2e-4
    else:
        assert mean_kl(table(reply), expected) < 1e-3


def test_smaller_tiles_stretch_the_position_table(smolvlm):
    options = {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 32}}
    media = [Image(tiny.picture(32, 32))]
    with Engine(smolvlm.folder, precision="fp32", processor_options=options) as engine:
        reply = engine.generate("<image>", media, **OBSERVED)
        prompt = prompt_of(engine, "<image>", media)
    pixels = torch.from_numpy(prompt.spans[0].payload.patchify(32)).view(1, 1, 3, 32, 32)
    expected = reference_table(smolvlm.reference, reply, prompt.token_ids, pixel_values=pixels)
    assert largest_gap(table(reply), expected) < 2e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sise": 1}, "no processor option 'sise'"),
        ({"size": 512}, "longest_edge"),
        ({"do_image_splitting": "false"}, "true or false"),
    ],
)
def test_a_bad_processor_option_is_named(smolvlm, options, cause):
    with pytest.raises(InlaidError, match=cause):
        Engine(smolvlm.folder, processor_options=options)
