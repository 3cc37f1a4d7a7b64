"""A package as a model, against the checkpoint that it was compiled from on the CPU."""

import json
import shutil
import sys
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from inlaid import Audio, Engine, Image, InlaidError, Video
from inlaid.cli import main
from inlaid.config import EngineConfig
from inlaid.errors import InputError
from tests import tiny
from tests.families.jina import ALPHA, RANK, TASKS, WIDTH, Reference, sound
from tests.families.qwen3_vl import PATCH
from tests.media.makers import video_bytes
from tests.npu import packages, stand_in
from tests.server.running import data_url, encoded, serving

AGREEMENT = 0.9999
SLICE, SIDE, FRAMES = 32, 6 * PATCH, 300  # Nine tokens for a picture; 3 s of sound.
PIXELS = [(SIDE // PATCH) ** 2, 6 * PATCH**2]
FITTED = {"picture_size": SIDE, "audio_seconds": FRAMES / 100}
PICTURE, FILM = tiny.picture(70, 50), [tiny.picture(48, 36, seed) for seed in range(3)]
TOWERS = {}


@torch.no_grad()
def _through_transformers(feed, weights, name):
    (x,) = feed.values()
    return {"tokens": TOWERS[name](torch.from_numpy(x)).numpy()}


def _write_encoder(path, source, shape, function):
    TOWERS[str(path)] = function
    result = [1, *function(torch.zeros(shape)).shape]
    ports = [{source: (shape, "float32")}, {"tokens": (result, "float32")}]
    stand_in.write(path, "transformers", [ports], {}, name=str(path))
    return result


def _compile(reference, folder):
    def adapter(_, index, task):
        stored = load_file(reference.folder / "adapters" / task / "adapter_model.safetensors")
        stem = f"base_model.model.language_model.layers.{index}"
        return {
            name: tuple(
                (scale * stored[f"{stem}.{name}.lora_{side}.weight"]).astype(bfloat16)
                for side, scale in (("A", 1), ("B", ALPHA / RANK))
            )
            for name in packages.PROJECTIONS
        }

    def see(x):
        grid = torch.tensor([[1, SIDE // PATCH, SIDE // PATCH]])
        return reference.tower(x, grid_thw=grid).last_hidden_state

    def hear(x):
        return reference.sound(x[0], feature_lens=torch.tensor(x.shape[-1:])).last_hidden_state

    options = {"length": SLICE, "capacities": range(0, 5 * SLICE, SLICE)}
    packages.compile_decoder(folder, reference.text, adapter=reference.tasks and adapter, **options)
    for kind, role, heads, tower, source, size, shape in [
        ("vision", "merger", reference.mergers, see, "pixel_values", "36x36", PIXELS),
        ("audio", "projector", reference.projectors, hear, "input_features", "3s", [1, 128, 300]),
        ("audio", "projector", reference.projectors, hear, "input_features", "4s", [1, 128, 400]),
    ]:
        if not reference.tasks:
            whole = lambda x, head=heads[None], tower=tower: head(tower(x))  # noqa: E731
            _write_encoder(folder / f"j_{kind}_{size}.axmodel", source, shape, whole)
            continue
        raw = _write_encoder(folder / f"j_{kind}_tower_{size}.axmodel", source, shape, tower)
        for task, head in heads.items():
            path = folder / f"j_{kind}_{role}_{task}_{size}.axmodel"
            _write_encoder(path, f"{kind}_raw_tokens", raw, lambda x, head=head: head(x[0]))
    weights = shutil.ignore_patterns("*.safetensors", "adapters")
    shutil.copytree(reference.folder, folder / "tokenizer", ignore=weights)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    known = {}

    def get(size, tasks=()):
        if (size, tasks) not in known:
            original, package = (tmp_path_factory.mktemp(size) for _ in range(2))
            _compile(Reference(original, size, tasks), package)
            cpu = Engine(original, precision="fp32", device="cpu", processor_options=FITTED)
            known[size, tasks] = SimpleNamespace(original=original, package=package, cpu=cpu)
        return known[size, tasks]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stand_in.KINDS, "transformers", _through_transformers)
        yield get
    for model in known.values():
        model.cpu.close()


def heard(samples):
    return Audio(sound(samples), sample_rate=16_000)


def assert_agree(ours, theirs):
    assert (ours * theirs).sum(1).min() > AGREEMENT


@pytest.mark.parametrize("size", ["nano", "small"])
def test_prompts_of_under_one_exactly_one_and_several_slices(compiled, axengine, size):
    model, frame = compiled(size), len("Document: ") + (size == "nano")
    lengths = {SLICE - 9: [1], SLICE: [1], SLICE + 1: [1, 2], 5 * SLICE: [1, 2, 3, 4, 5]}
    texts = [("0123456789" * 16)[: length - frame] for length in lengths]
    with Engine(model.package) as engine:
        for text, groups in zip(texts, lengths.values(), strict=True):
            axengine.runs.clear()
            engine.embed([text])
            assert sorted({group for _, group in axengine.runs}) == [0, *groups]
        assert_agree(engine.embed(texts), model.cpu.embed(texts))
        options = {"role": "query", "dimensions": 32}
        assert_agree(engine.embed(texts, **options), model.cpu.embed(texts, **options))
        axengine.runs.clear()
        with pytest.raises(InputError, match=f"{5 * SLICE + 1} tokens.* {5 * SLICE}$"):
            engine.embed([texts[-1] + "0"])
        assert not axengine.runs


@pytest.mark.parametrize("size", ["nano", "small"])
def test_every_modality(compiled, size):
    model = compiled(size)
    inputs = [Image(PICTURE), heard(48_000), heard(9000), ["A ", Image(PICTURE), heard(5000), "."]]
    with Engine(model.package) as engine:
        assert_agree(engine.embed(inputs), model.cpu.embed(inputs))
        with pytest.warns(UserWarning, match="approximate: video frames"):
            assert_agree(engine.embed([Video(FILM)]), model.cpu.embed([Video(FILM)]))
        with pytest.raises(InputError, match="hears 4 s at most"):
            engine.embed([heard(64_001)])


def test_sound_of_whole_windows_is_heard_as_the_original_hears_it(compiled):
    model = compiled("small")
    with Engine(model.package) as engine, Engine(model.original, precision="fp32") as plain:
        inputs = [heard(32_000), heard(64_000)]
        assert_agree(engine.embed(inputs), plain.embed(inputs))


def test_tasks(compiled):
    model, inputs = compiled("nano", TASKS), ["the same words " * 3, Image(PICTURE)]
    with Engine(model.package) as engine:
        for task in (None, *TASKS):
            assert_agree(engine.embed(inputs, task=task), model.cpu.embed(inputs, task=task))
        with pytest.warns(UserWarning, match="approximate: special tokens"):
            engine.embed([heard(5000)])
        with pytest.raises(InputError, match="it has: retrieval, text-matching"):
            engine.embed(inputs, task="poetry")


def test_a_config_that_is_only_the_runtimes(compiled, tmp_path):
    model, folder = compiled("nano"), tmp_path / "package"
    shutil.copytree(model.package, folder, ignore=shutil.ignore_patterns("tokenizer"))
    shutil.copytree(model.package / "tokenizer", folder, dirs_exist_ok=True)
    packages.configure(
        folder,
        tokens_embed_num=tiny.VOCAB,
        tokens_embed_size=WIDTH,
        prefill_mask_mode="bidirectional",
    )
    with Engine(folder) as engine:
        assert_agree(engine.embed(["a", heard(9000)]), model.cpu.embed(["a", heard(9000)]))


def test_a_plan_loads_nothing_and_knows_when_a_layer_changed(compiled, axengine, monkeypatch):
    folder = compiled("nano").package
    monkeypatch.setitem(sys.modules, "axengine", None)
    engine_config = EngineConfig(folder)
    assert (engine_config.abilities, engine_config.plan.fits) == (["embed"], True)
    before = engine_config.checkpoint.revision()
    (folder / "llama_post.axmodel").touch()
    assert engine_config.checkpoint.revision() != before
    with pytest.raises(InlaidError, match="cannot use axengine"):
        Engine(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: next(f.glob("*_l1_*")).unlink(), "lacks llama_p32_l1"),
        (lambda f: next(f.glob("*_l1_*")).write_text("cut"), "cannot load"),
        (lambda f: (f / packages.TABLE).write_text("cut"), "wrong size"),
        (lambda f: packages.configure(f, tokens_embed_size=5), "72 wide, but its config says 5"),
        (lambda f: (f / "tokenizer/config.json").write_text("{}"), "no tokens_embed_num or"),
        (lambda f: shutil.rmtree(f / "tokenizer"), "no tokenizer.json"),
        (lambda f: tiny.tokenizer().save_pretrained(f / "tokenizer"), "not that of jina"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_package_is_refused(compiled, tmp_path, damage, message):
    folder = shutil.copytree(compiled("nano").package, tmp_path / "package")
    damage(folder)
    with pytest.raises(InlaidError, match=message):
        Engine(folder)


def test_a_failure_spoils_no_other_call_and_holds_no_handle(
    compiled, axengine, monkeypatch, tmp_path
):
    model = compiled("small")
    folder = shutil.copytree(model.package, tmp_path / "p", ignore=shutil.ignore_patterns("j_a*"))
    with Engine(folder) as engine:
        with pytest.raises(InputError, match="no encoder for sound"):
            engine.embed([heard(5000)])
        with monkeypatch.context() as patch:
            patch.setitem(stand_in.KINDS, "post", None)
            with pytest.raises(InlaidError, match=r"cannot run .*post"):
                engine.embed(["a", "b"])
        assert_agree(engine.embed([Image(PICTURE)]), model.cpu.embed([Image(PICTURE)]))
        assert axengine.loaded
    assert not axengine.loaded
    Engine(folder).embed(["a"])  # Dropped, not closed.
    assert not axengine.loaded


def test_the_server(compiled, tmp_path, monkeypatch):
    """Its process has only the stand-in's own kinds of model."""
    towers = shutil.ignore_patterns("j_*")
    folder = shutil.copytree(compiled("nano").package, tmp_path / "package", ignore=towers)
    matrix = packages.noise(4 * PIXELS[1], WIDTH)
    packages.encoder(folder / "j_vision_36x36.axmodel", "pixel_values", PIXELS, matrix)
    shutil.copy(stand_in.__file__, tmp_path / "axengine.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    inputs = ["the cat " * 9, {"image": data_url(encoded(PICTURE))}]
    with serving(tmp_path, folder) as server, Engine(folder) as engine:
        answer = server.call("/v1/embeddings", {"input": inputs}).json
        ours = np.float32([entry["embedding"] for entry in answer["data"]])
        assert_agree(ours, engine.embed([inputs[0], Image(PICTURE)]))
        refusal = server.call("/v1/embeddings", {"input": "0" * 200})
        assert (refusal.status, "the package holds" in refusal.text) == (400, True)


@pytest.fixture
def npu_embed(inlaid, monkeypatch, capsysbinary):
    def run(package, flags):
        arguments = ["npu-embed", "--llm-axmodel-path", str(package), *flags.split()]
        monkeypatch.setattr(sys, "argv", ["inlaid", *arguments])
        with pytest.raises(SystemExit):
            main()
        out, err = capsysbinary.readouterr()
        return json.loads(out or "null"), err.decode()

    Path("film.mkv").write_bytes(video_bytes(FILM, 3, sound=sound(16_000)))
    return run


@pytest.mark.parametrize("size", ["nano", "small"])
@pytest.mark.parametrize(
    ("given", "mode", "tokens"),
    [
        ("photo.jpg", "vision", 9),
        ("talk.wav", "audio", 25),
        ("film.mkv --max-frames 2", "video", 18),
    ],
)
def test_one_tool_makes_the_reference_and_checks_the_board(
    compiled, inlaid, npu_embed, size, given, mode, tokens
):
    model = compiled(size)
    with wave.open("talk.wav", "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((sound(16_000) * 32767).astype("<i2").tobytes())
    flags = f"{given} --role query --precision fp32 --picture-size {SIDE} --audio-seconds 3"
    flags += " --out v.npy --save-token-npy deep/t.npy"
    status, _, err = inlaid("embed", *flags.split(), model=model.original)
    assert status == 0, err
    vector, rows = np.load("v.npy"), np.load("deep/t.npy")
    assert (vector.shape, rows.shape, rows.dtype) == ((1, WIDTH), (1, tokens, WIDTH), np.float32)

    flags = f"{given} --role query --reference-npy v.npy --reference-token-npy deep/t.npy"
    report, _ = npu_embed(model.package, flags)
    assert report["reference_compare"]["cosine"] > AGREEMENT
    assert report["reference_token_compare"]["max_abs_diff"] < 1e-4
    assert (report["mode"], report["multimodal_token_count"]) == (f"{mode}_embedding", tokens)
    assert (report["file"], report["prepared_inputs"]) == (given.split()[0], None)
    assert ("approximate" in report) == (mode == "video")


def test_the_mode_can_choose_a_videos_sound(compiled, npu_embed):
    report, _ = npu_embed(compiled("nano").package, "film.mkv --mode audio_embedding")
    assert report["runtime_input_shapes"] == {"input_features": [1, 128, FRAMES]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either a media file, or both"),
        ("photo.jpg --meta-json m.json", "either a media file, or both"),
        ("--prepared-inputs i.npz --meta-json m.json --role query", "are for a media file"),
        ("photo.jpg --mode audio_embedding", "is image, which does not fit"),
        ("none.jpg", "none.jpg"),
    ],
)
def test_bad_flags_with_a_media_file(compiled, npu_embed, flags, message):
    report, err = npu_embed(compiled("nano").package, flags)
    assert (report, message in err) == (None, True)


def test_tokens_are_saved_for_one_file_only(inlaid):
    status, _, err = inlaid("embed", "photo.jpg", "--text=a", "--save-token-npy=t.npy")
    assert (status, "exactly one file" in err) == (2, True)
