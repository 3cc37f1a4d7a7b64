import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

from inlaid import InlaidError
from inlaid.models.registry import has_files, identify
from inlaid.npu import Package
from tests import tiny
from tests.npu.packages import (
    IMAGE,
    LAYERS,
    PIXELS,
    SLICE,
    TASKS,
    WIDTH,
    compile_package,
    configure,
    encoded,
    expected,
    noise,
)

AGREEMENT = 0.9999  # States pass between layers as bf16.


@pytest.fixture
def build(tmp_path):
    def build(original, exact=True, config=None, **options):
        folder = compile_package(tmp_path / "package", original.model, **options)
        if config:
            configure(folder, **config)
        return Package(folder, model=original.folder, exact=exact)

    return build


def prompt(length):
    return np.random.default_rng(length).integers(256, size=length).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"suffixes": True},
        {"axes": 3},
        {"capacities": (0, 13, 30)},
        {"capacities": (24,)},
        {"length": 16, "capacities": (0, 16)},
        {"normed": "output"},
    ],
    ids=str,
)
def test_vectors_match_transformers(build, original, options):
    with build(original, **options) as package:
        assert (package.slice_length, package.max_tokens) == (options.get("length", SLICE), 32)
        for length in (1, SLICE - 3, SLICE, SLICE + 1, 2 * SLICE, 3 * SLICE + 3, 4 * SLICE):
            ids = prompt(length)
            vector = package.embed(ids)
            assert (vector.dtype, np.linalg.norm(vector)) == (np.float32, pytest.approx(1))
            assert vector @ expected(original.model, ids) > AGREEMENT, length
            assert not package.approximations(ids)


def test_a_causal_slice_runs_once_in_its_own_group(build, small, axengine):
    with build(small) as package:
        package.embed(prompt(2 * SLICE + 1))
    assert [group for _, group in axengine.runs] == [1, 2, 3] * LAYERS + [0]


def test_the_approximate_mask_hides_later_slices_and_says_so(build, nano):
    ids = prompt(3 * SLICE - 2)
    slices = torch.arange(len(ids)) // SLICE
    mask = (slices[:, None] >= slices)[None, None]
    with build(nano, exact=False) as package:
        vector = package.embed(ids)
        assert "no slice saw" in package.approximations(ids)[0]
        assert not package.approximations(ids[:SLICE])
    assert vector @ expected(nano.model, ids, mask=mask) > AGREEMENT
    assert vector @ expected(nano.model, ids) < 0.99


def test_the_package_chooses_the_mask(build, small):
    ids = prompt(SLICE + 4)
    everything = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool)
    with build(small, config={"prefill_mask_mode": "bidirectional"}) as package:
        assert package.embed(ids) @ expected(small.model, ids, mask=everything) > AGREEMENT


def test_a_post_model_of_logits_alone_is_reported(build, small):
    ids = prompt(5)
    with build(small, normed=None) as package:
        vector = package.embed(ids) * small.model.norm.weight.detach().numpy()
        assert "final norm" in package.approximations(ids)[0]
    assert vector @ expected(small.model, ids) / np.linalg.norm(vector) > AGREEMENT


@pytest.mark.parametrize("suffixes", [False, True])
def test_tasks_choose_adapters_and_heads(build, original, suffixes):
    pixels, ids = noise(*PIXELS), [*prompt(6), IMAGE, *prompt(9)]
    with build(original, multi_task=True, suffixes=suffixes) as package:
        assert package.tasks == ["retrieval", "text_matching"]
        for asked, task in [(None, TASKS[0]), (TASKS[1],) * 2, ("text_matching", TASKS[1])]:
            rows = package.encode("image", {"pixel_values": pixels}, asked).rows
            np.testing.assert_allclose(rows, encoded(pixels, task), atol=1e-5)
            placed = package.place(ids, "image", rows)
            assert (
                package.embed(*placed, asked) @ expected(original.model, *placed, task) > AGREEMENT
            )
        with pytest.raises(InlaidError, match=r"'rhyming'.*retrieval, text_matching"):
            package.embed(ids, task="rhyming")


def test_the_encoder_is_chosen_by_the_shape_of_its_input(build, nano, axengine):
    with build(nano) as package:
        shapes = [{"input_features": (1, 6, frames)} for frames in (12, 36)]
        assert package.input_shapes("audio") == shapes
        sound = noise(6, 36)
        result = package.encode("audio", {"input_features": sound.astype(np.float64, order="F")})
        assert result.encoder.name == "tiny_audio_3s.axmodel"
        np.testing.assert_allclose(result.rows, encoded(sound), atol=1e-5)
        assert len(axengine.loaded) == LAYERS + 2  # The post model, and that encoder alone.
        with pytest.raises(InlaidError, match=r"\[1, 6, 12\], not .*\[1, 6, 36\], not \[6, 5\]"):
            package.encode("audio", {"input_features": noise(6, 5)})


def test_an_onnx_encoder_runs_on_the_cpu(nano, tmp_path):
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    constants = {"shape": np.array([1, -1, 24]), "matrix": noise(24, WIDTH) / 24**0.5}
    graph = make.make_graph(
        [
            make.make_node("Reshape", ["x", "shape"], ["joined"]),
            make.make_node("MatMul", ["joined", "matrix"], ["tokens"]),
        ],
        "encoder",
        [make.make_tensor_value_info("x", floats, ["patches", 6])],
        [make.make_tensor_value_info("tokens", floats, [1, "tokens", WIDTH])],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    path = tmp_path / "encoder.onnx"
    onnx.save(make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)]), path)
    folder, frames = compile_package(tmp_path / "package", nano.model), noise(2, 12, 6)
    with Package(folder, model=nano.folder, encoder=path) as package:
        assert package.input_shapes("video") == [{"x": (-1, 6)}]
        rows = package.encode("video", {"pixel_values_frames": frames}).rows
    np.testing.assert_allclose(rows, encoded(frames), atol=1e-5)


def test_a_package_describes_itself(small, tmp_path):
    folder = compile_package(tmp_path / "package", small.model)
    shutil.copytree(small.folder, folder / "tokenizer")
    assert identify(folder)[1].is_compiled
    assert not has_files(small.folder, "*.axmodel")
    for i in range(LAYERS):
        (folder / f"llama_p{SLICE}_l{i}_together.axmodel").rename(folder / f"{i}.axmodel")
    (folder / "llama_post.axmodel").rename(folder / "last.axmodel")
    next(folder.glob("*.bin")).rename(folder / "table")
    configure(
        folder,
        template_filename_axmodel="%d.axmodel",
        axmodel_num=LAYERS,
        filename_post_axmodel="last.axmodel",
        filename_tokens_embed="table",
    )
    with Package(folder) as package:
        assert package.embed(prompt(9)) @ expected(small.model, prompt(9)) > AGREEMENT


def test_the_slice_length_chooses_among_sets_of_layers(build, small, tmp_path):
    folder = compile_package(tmp_path / "package", small.model, length=4)
    with pytest.raises(InlaidError, match="several sets of layers"):
        build(small)
    with Package(folder, model=small.folder, slice_length=4) as package:
        assert package.slice_length == 4


@pytest.mark.parametrize(("capacity", "limit"), [(SLICE, 2 * SLICE), (4096, 2047)])
def test_prompts_past_the_limit_are_refused_unrun(build, nano, axengine, capacity, limit):
    with build(nano, capacities=(0, capacity)) as package:
        with pytest.raises(InlaidError, match=f"{limit + 1} tokens.* {limit}$"):
            package.embed(prompt(limit + 1))
        assert not axengine.runs
        with pytest.raises(InlaidError, match=f"5000 tokens.* {limit};"):
            package.encode("video", {"pixel_values_frames": noise(1000, *PIXELS)})
        assert len(axengine.runs) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "0 tokens"),
        (([1, tiny.VOCAB],), "outside the embedding table"),
        (([1, -1],), "outside the embedding table"),
        (([1, 2], {1: noise(2, WIDTH)}), "do not fit"),
        (([1, 2], {0: noise(1, 5)}), "do not fit"),
        (([1, 2], {}, "clustering"), "one task"),
    ],
)
def test_a_bad_call_spoils_no_other(build, small, arguments, message):
    with build(small) as package:
        before = package.embed(prompt(12))
        with pytest.raises(InlaidError, match=message):
            package.embed(*arguments)
        np.testing.assert_array_equal(package.embed(prompt(12)), before)


def test_threads_take_turns_and_a_closed_package_refuses(build, nano, axengine):
    prompts = [prompt(SLICE - i) for i in range(8)]
    with build(nano) as package, ThreadPoolExecutor(4) as pool:
        alone = [package.embed(ids) for ids in prompts]
        order = axengine.runs.copy()
        np.testing.assert_array_equal(list(pool.map(package.embed, prompts)), alone)
        assert axengine.runs == order * 2
    package.close()
    with pytest.raises(InlaidError, match="closed"):
        package.embed([1])
