import asyncio
import threading

import numpy as np
import pytest
import torch
import transformers
from PIL import Image as Pillow
from PIL import ImageDraw

from inlaid import AsyncEngine, Audio, Engine, Image, InlaidError, Video
from inlaid.models.defaults import EMBED_MODEL
from tests import driving, tiny
from tests.families import siglip as family

TEXTS = ["the cat", "", "Yes, the other one!"]
PICTURES = [tiny.picture(150, 70, 1), tiny.picture(20, 31, 2), tiny.picture(40, 40, 3)]


@pytest.fixture(scope="module")
def engine(siglip):
    with Engine(siglip.folder, device="cpu") as engine:
        yield engine


@torch.no_grad()
def reference_vectors(model, processor, texts, pictures):
    length = model.config.text_config.max_position_embeddings
    inputs = processor(
        text=texts, images=pictures, padding="max_length", max_length=length, return_tensors="pt"
    )
    outputs = model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    return torch.cat([outputs.text_embeds, outputs.image_embeds]).numpy()


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def test_vectors_are_the_references(siglip, backend):
    with Engine(siglip.folder, precision="fp32", device="cpu") as engine:
        ours = engine.embed([*TEXTS, *map(Image, PICTURES)])
    assert ours.dtype == np.float32
    theirs = reference_vectors(siglip.reference, family.processor(), TEXTS, PICTURES)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_a_vector_does_not_depend_on_its_batch(siglip, engine):
    inputs = [*TEXTS, *(Image(tiny.picture(30, 30, seed)) for seed in range(70))]
    with Engine(siglip.folder, device="cpu") as other:
        alone = np.concatenate([other.embed([given]) for given in inputs])
    np.testing.assert_array_equal(engine.embed(iter(inputs)), alone)


def test_a_video_and_a_mixture_are_means(engine):
    frames, (text,) = engine.embed(map(Image, PICTURES)), engine.embed(["the cat"])
    video, middle, joint = engine.embed(
        [Video(PICTURES), Video(PICTURES, max_frames=1), ["the cat", Video(PICTURES)]]
    )
    np.testing.assert_allclose(video, unit(frames.mean(0)), atol=1e-6)
    np.testing.assert_allclose(middle, frames[1], atol=1e-6)
    np.testing.assert_allclose(joint, unit(text + video), atol=1e-6)


def test_dimensions_cut_before_scaling(engine):
    short = engine.embed(TEXTS, dimensions=5)
    np.testing.assert_allclose(short, unit(engine.embed(TEXTS)[:, :5]), atol=1e-6)
    assert engine.embed([], dimensions=5).shape == (0, 5)
    assert engine.embed("one string").shape == (1, 36)


def test_a_typed_control_token_is_text(engine):
    plain, typed = engine.embed(["the", "the<|im_end|>"])  # As a token, it would be padding.
    assert plain @ typed < 0.999


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (["a", Image(b"junk")], {}, "input 1: image"),
        ([Audio(np.zeros(99), sample_rate=8000)], {}, "takes no audio"),
        (["x" * 30], {}, "31 tokens, and this model reads 24"),
        ([["a"] * 300], {}, "too long"),
        ([[]], {}, "empty"),
        ([3], {}, "not int"),
        (None, {}, "must be a list"),
        (["a"], {"dimensions": 37}, "from 1 to 36"),
        (["a"], {"role": "judge"}, "role must be"),
        (["a"], {"task": "retrieval"}, "no tasks"),
    ],
)
def test_bad_input_is_named(engine, inputs, options, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.embed(inputs, **options)
    assert driving.is_idle(engine)


def test_a_model_says_what_it_cannot_do(engine, llama):
    with pytest.raises(InlaidError, match="cannot chat, it can only: embed"):
        engine.chat("hi")
    with Engine(llama.folder) as other, pytest.raises(InlaidError, match="cannot embed"):
        other.embed(["hi"])


def test_awaiting_gives_the_same_and_cancelling_ends_the_call(siglip, engine):
    def callers():
        return [t for t in threading.enumerate() if t.name.startswith("inlaid-call")]

    async def run():
        async with AsyncEngine(siglip.folder, device="cpu") as awaited:
            with driving.paused(awaited._core):
                call = asyncio.create_task(awaited.embed(list(map(str, range(100)))))
                await asyncio.sleep(0.05)
                (thread,) = callers()
                call.cancel()
                await asyncio.to_thread(thread.join, 60)
                assert not thread.is_alive()
            assert driving.is_idle(awaited)
            assert awaited._core.encoded.encodes == 0
            return await awaited.embed(TEXTS)

    np.testing.assert_array_equal(asyncio.run(run()), engine.embed(TEXTS))


def drawing(colour, shape):
    picture = Pillow.new("RGB", (320, 240), "white")
    getattr(ImageDraw.Draw(picture), shape)((90, 50, 230, 190), colour)
    return picture


@pytest.mark.real_weights
def test_the_published_model():
    texts = ["A red circle.", "a blue square", "a <shop> receipt, with a total / sum"]
    pictures = [
        drawing("red", "ellipse"),
        drawing("blue", "rectangle"),
        Pillow.open(tiny.__file__.replace("tests/tiny.py", "examples/receipt.jpg")),
    ]
    model = transformers.SiglipModel.from_pretrained(EMBED_MODEL)
    processor = transformers.SiglipProcessor.from_pretrained(EMBED_MODEL)
    theirs = reference_vectors(model, processor, texts, pictures)
    for precision, least in ("fp32", 0.9999), ("auto", 0.995):
        with Engine(EMBED_MODEL, precision=precision, device="cpu") as engine:
            ours = engine.embed([*texts, *map(Image, pictures)])
        assert (ours * theirs).sum(1).min() >= least
        assert (ours[:3] @ ours[3:].T).argmax(1).tolist() == [0, 1, 2]
