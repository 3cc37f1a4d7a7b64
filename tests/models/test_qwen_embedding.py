"""Qwen3-Embedding and Qwen3-VL-Embedding, against their authors' recipes run by transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors
from transformers.video_utils import VideoMetadata

from inlaid import Engine, Image, Video
from inlaid.config import EngineConfig
from inlaid.errors import CheckpointError, InputError
from tests import tiny
from tests.families import qwen3_vl
from tests.families.jina import assert_same

POOLED = "<|endoftext|>"
PICTURE = tiny.picture(200, 90)
FILM = [tiny.picture(144, 132, seed) for seed in range(4)]  # Of a size that is kept.
SEARCH = "Given a web search query, retrieve relevant passages that answer the query"


def with_end(tokenizer):
    end = POOLED, tokenizer.convert_tokens_to_ids(POOLED)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {POOLED}", special_tokens=[end]
    )
    return tokenizer


def write_modules(folder, *others, mode="lasttoken"):
    """The files of sentence-transformers."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2"} | dict.fromkeys(others)
    modules = [{"type": f"sentence_transformers.models.{n}", "path": p} for n, p in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    modes = {f"pooling_mode_{name}": name == mode for name in ("lasttoken", "mean_tokens")}
    tiny.write_json(folder / "1_Pooling/config.json", **modes)


@torch.no_grad()
def last_row(model, inputs):
    row = model(**inputs).last_hidden_state[0, -1]
    return (row / row.norm()).numpy()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """As published: a body's tensors alone, under a config that names a class with a head."""
    folder = tmp_path_factory.mktemp("qwen3_embedding")
    config = transformers.Qwen3Config(**tiny.TEXT, head_dim=16)
    model = tiny.randomized(transformers.Qwen3Model(config))
    tokenizer = with_end(tiny.tokenizer([*tiny.SPECIAL[:2], POOLED]))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tiny.write_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    write_modules(folder)
    with Engine(folder, precision="fp32", device="cpu") as engine:
        yield folder, engine, lambda text: last_row(model, tokenizer(text, return_tensors="pt"))


@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ({}, ""),
        ({"role": "query"}, f"Instruct: {SEARCH}\nQuery:"),
        ({"role": "query", "task": "Find the code"}, "Instruct: Find the code\nQuery:"),
        ({"role": "document", "task": "Find the code"}, ""),
    ],
)
def test_text_matches_the_reference(text, options, prefix):
    _, engine, reference = text
    inputs = ["What is it?", "a quick fox " * 60]  # The second is split between steps.
    for given, ours in zip(inputs, engine.embed(inputs, **options), strict=True):
        assert_same(ours, reference(prefix + given))


def test_text_refusals(text, tmp_path):
    folder, engine, _ = text
    with pytest.raises(InputError, match="cannot chat"):
        engine.chat("a")
    with pytest.raises(InputError, match="takes no image"):
        engine.embed([Image(PICTURE)])
    folder = shutil.copytree(folder, tmp_path / "model")
    write_modules(folder, mode="mean_tokens")
    with pytest.raises(CheckpointError, match="only lasttoken"):
        Engine(folder)
    write_modules(folder, "Dense")
    with pytest.raises(CheckpointError, match="lists Dense"):
        Engine(folder)


@pytest.fixture(scope="module", params=["the tokenizer ends a text", "the prompt does"])
def visual(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_vl_embedding")
    model = qwen3_vl.write_model(folder, tie_word_embeddings=True).model
    tokenizer = tiny.tokenizer([*qwen3_vl.SPECIAL, POOLED], qwen3_vl.TEMPLATE)
    stored = qwen3_vl.processor()
    stored.tokenizer = with_end(tokenizer) if "tokenizer" in request.param else tokenizer
    stored.save_pretrained(folder)
    write_modules(folder)
    # The script's sizes, which are not the checkpoint's.
    processor = qwen3_vl.processor(
        {"size": qwen3_vl.areas(4, 1800)}, {"size": qwen3_vl.areas(1, 999)}
    )
    processor.tokenizer = with_end(tokenizer)

    def reference(instruction, content):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
        turns = [{"role": "system", "content": instruction}, {"role": "user", "content": parts}]
        prompt = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        media = {"images": [PICTURE]} if qwen3_vl.IMAGE in prompt else {}
        if qwen3_vl.VIDEO in prompt:
            metadata = [VideoMetadata(total_num_frames=len(FILM), fps=1)]
            media |= {"videos": [np.stack(FILM)], "video_metadata": metadata}
        return last_row(model, processor(text=prompt, **media, return_tensors="pt"))

    with Engine(folder, precision="fp32", device="cpu") as engine:
        yield folder, engine, reference


SEEN, WATCHED, USUAL = {"type": "image"}, {"type": "video"}, "Represent the user's input."


@pytest.mark.parametrize(
    ("given", "task", "instruction", "content"),
    [
        ("A cat", None, USUAL, ["A cat"]),
        ("", None, USUAL, ["NULL"]),
        (Image(PICTURE), " Find the like ", "Find the like.", [SEEN]),
        (Video(FILM), "Which?", "Which?", [WATCHED]),
        (["A cat", Image(PICTURE), Video(FILM)], None, USUAL, [WATCHED, SEEN, "A cat"]),
    ],
    ids=["text", "nothing", "image", "video", "mixture"],
)
def test_every_modality_matches_the_reference(visual, given, task, instruction, content):
    _, engine, reference = visual
    assert_same(engine.embed([given], task=task)[0], reference(instruction, content))


def test_a_video_gives_a_frame_a_second_up_to_64_within_one_area(visual):
    folder, engine, _ = visual
    processor = EngineConfig(folder).family.processor
    for count, pairs, most in [(11, 5, 768), (70, 32, 7680 // 32)]:
        pieces = processor.expand(Video([tiny.picture(400, 400)] * count))
        lengths = [piece.length for piece in pieces if not isinstance(piece, str)]
        assert (len(lengths), 0.9 * most < lengths[0] <= most) == (pairs, True)
    with pytest.raises(InputError, match="cannot chat"):
        engine.chat("a")
