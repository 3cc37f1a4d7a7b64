"""ming_stages.json holds 24 evenly spaced values of each stage as the authors' code computes it
(yongjie-lv/Ming at 85d7e43, fp32), from the weights and inputs that are rebuilt here."""

import json
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from inlaid.errors import CheckpointError, InputError
from inlaid.models.ming.vocoder import MAX_CODES, VocoderFiles
from inlaid.models.ming.voices import read_voice
from inlaid.ops import select_backend
from inlaid.weights import Checkpoint
from tests.families.ming import files
from tests.families.ming.files import normal

STAGES = json.loads(Path(__file__).with_name("ming_stages.json").read_text())
SENTENCE = files.codes("sentence", 30)
SETTINGS = "audio_detokenizer_stream.yaml"


def finish(work):
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


def write(folder, sizes=files.TINY):
    files.write_vocoder(folder, sizes)
    (folder / "config.json").write_text("{}")
    return folder


def load(folder, precision="fp32"):
    return VocoderFiles(Checkpoint(folder)).load(select_backend("cpu", 1).with_tensors(), precision)


def mel_of(vocoder, voice):
    return finish(vocoder.flow(SENTENCE, voice, normal("flow noise", 200, 80)))


def assert_as_authors(stage, x, tolerance):
    assert list(x.shape) == STAGES[stage]["shape"]
    picked = x.flatten()[torch.arange(24) * (x.numel() - 1) // 23]
    assert picked.tolist() == pytest.approx(STAGES[stage]["values"], abs=tolerance), stage


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "talker")


@pytest.fixture(scope="module")
def vocoder(folder):
    return load(folder)


@pytest.fixture(scope="module")
def voice(folder):
    return read_voice(files.write_voice(folder / "ann.pt"))


def test_each_stage_of_the_flow_is_the_authors(folder, voice, backend):
    vocoder = load(folder)
    codes = torch.tensor(files.codes("long", 257))  # The last slice is one row.
    assert_as_authors("conformer", finish(vocoder.flow.conformer(codes)), 1e-4)
    x = normal("estimator", 2, 45, 320)
    x[:, :, 160:240] = x[:, :1, 160:240].clone()  # The speaker is the same in all frames.
    assert_as_authors("estimator", finish(vocoder.flow.estimator(x, 0.3)), 1e-4)
    assert_as_authors("mel", mel_of(vocoder, voice), 1e-4)
    bare = replace(voice, mel_codes=(), mel=voice.mel[:0])
    assert_as_authors("mel without reference", mel_of(vocoder, bare), 1e-4)


def test_each_stage_of_hift_is_the_authors(vocoder, voice):
    hift, mel, noise = vocoder.hift, normal("mel", 25, 80), normal("hift noise", 9, 30 * 480)
    assert_as_authors("pitch", finish(hift.pitch(mel)), 1e-3)
    assert_as_authors("shaped", finish(hift.shape(mel, 0.2 * normal("excitation", 25 * 480))), 1e-5)
    # The rest pass through a phase of thousands of radians, which the authors keep in fp32.
    pitch = (100 * normal("pitch", 25)).clamp(min=0)
    assert_as_authors("excitation", finish(hift.excite(pitch, noise[:, : 25 * 480])), 3e-4)
    assert_as_authors("samples", finish(hift(mel_of(vocoder, voice), noise)), 1e-3)


def test_frames_for_each_code_come_from_the_tensors(tmp_path, voice):
    sizes = files.TINY._replace(frames_per_code=2)
    vocoder = load(write(tmp_path, sizes))
    suited = read_voice(files.write_voice(tmp_path / "ann.pt", sizes=sizes))
    assert_as_authors("mel at two frames a code", mel_of(vocoder, suited), 1e-4)
    with pytest.raises(InputError, match="'ann' has 21 mel frames, but this model needs 42"):
        vocoder(SENTENCE, voice)


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.02), ("int16", 0.02), ("int8", 0.06)])
def test_lower_precisions_stay_near(folder, vocoder, voice, precision, error):
    exact = mel_of(vocoder, voice)
    assert 0 < (mel_of(load(folder, precision), voice) - exact).norm() / exact.norm() < error


def test_sound_depends_on_its_seed_alone(vocoder, voice):
    state = torch.get_rng_state()
    first, other = vocoder(SENTENCE, voice, seed=1), vocoder(SENTENCE[:9], voice)
    for _ in range(100):
        next(first)
        next(other)
    samples = finish(first)
    assert (samples.shape, samples.dtype) == ((30 * 480,), torch.float32)
    assert torch.equal(samples, finish(vocoder(SENTENCE, voice, seed=1)))
    assert not torch.equal(samples, finish(vocoder(SENTENCE, voice, seed=-2)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("count", [0, 1])
def test_the_shortest_sentences(vocoder, voice, count):
    bare = replace(voice, mel_codes=(), mel=voice.mel[:0])
    assert finish(vocoder([5] * count, bare)).shape == (480 * count,)


def test_bad_input_is_refused_before_any_work(vocoder, voice):
    for codes, speaker, message in [
        ([0] * (MAX_CODES + 1), voice, "the limit is 1500"),
        ([64], voice, "code 64, outside 0 to 63"),
        ([-1], voice, "code -1"),
        ([0], replace(voice, mel_codes=(99,) * 21), "'ann' has the speech code 99"),
        ([0], replace(voice, mel=voice.mel[:, :40]), "40 mel bins"),
        ([0], replace(voice, mel_speaker=torch.ones(7)), "7 numbers for its speaker"),
    ]:
        with pytest.raises(InputError, match=message):
            vocoder(codes, speaker)


def test_a_survey_gives_sizes(folder, vocoder):
    outline, nbytes = VocoderFiles(Checkpoint(folder)).survey(
        select_backend("cpu", 1).with_tensors(), "fp32"
    )
    tensors = files.flow_tensors() | files.hift_tensors()
    assert nbytes == sum(x.nbytes for x in tensors.values())
    assert outline.working_bytes() == vocoder.working_bytes() > vocoder.working_bytes(100, 100)


@pytest.mark.parametrize("spelling", ["parametrized", "folded"])
def test_every_spelling_of_weight_norm(copy, spelling):
    tensors = files.hift_tensors()
    for layer in [name.removesuffix(".weight_v") for name in tensors if name.endswith("_v")]:
        g, v = tensors.pop(f"{layer}.weight_g"), tensors.pop(f"{layer}.weight_v")
        if spelling == "folded":
            tensors[f"{layer}.weight"] = torch._weight_norm(v, g)
        else:
            tensors[f"{layer}.parametrizations.weight.original0"] = g
            tensors[f"{layer}.parametrizations.weight.original1"] = v
    torch.save(tensors, copy / "hift_v2.pt")
    work = load(copy).hift.shape(normal("mel", 25, 80), 0.2 * normal("excitation", 25 * 480))
    assert_as_authors("shaped", finish(work), 1e-5)


@pytest.mark.parametrize(
    ("file", "name", "value", "message"),
    [
        ("flow_stream.pt", "encoder.after_norm.bias", None, "missing: encoder.after_norm.bias"),
        ("flow_stream.pt", "encoder_proj.weight", None, "missing: encoder_proj.weight"),
        ("flow_stream.pt", "encoder.up_layer.conv.weight", torch.ones(3), r"conv.weight is \[3\]"),
        ("flow_stream.pt", "spare", torch.ones(1), "unexpected: spare"),
        ("flow_stream.pt", "args", Namespace(), "holds a argparse.Namespace"),
        ("hift_v2.pt", "conv_pre.weight_g", None, "missing: conv_pre.weight_g"),
        ("hift_v2.pt", "ups.1.bias", torch.ones(3), r"ups.1.bias is \[3\], not \[8\]"),
        ("hift_v2.pt", "ups.1.bias", torch.ones(8).int(), "not floating point: ups.1.bias"),
    ],
)
def test_faulty_tensors_are_named(copy, file, name, value, message):
    tensors = (files.hift_tensors if "hift" in file else files.flow_tensors)() | {name: value}
    torch.save({key: x for key, x in tensors.items() if x is not None}, copy / file)
    with pytest.raises(CheckpointError, match=f"{file}.*{message}"):
        load(copy)


def test_weights_that_give_nan_are_reported(copy, voice):
    tensors = files.hift_tensors() | {"conv_post.bias": torch.full((18,), torch.nan)}
    torch.save(tensors, copy / "hift_v2.pt")
    with pytest.raises(CheckpointError, match="gave NaN"):
        finish(load(copy)([1], voice))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sample_rate: 24000", "sample_rate: 22050", "hift.sampling_rate must be 24000"),
        ("sample_rate: 24000", "sample_rate: !ref <sample_rate>", "sampling_rate must be 24000"),
        ("act_fn: 'gelu'", "", "act_fn must be gelu"),
        (", inference_cfg_rate: 0.7", "", "inference_cfg_rate is missing"),
        ("3e-3", "[]", "nsf_sigma must be a number"),
        ("num_heads: 2", "num_heads: 0", "num_heads must be written in whole numbers"),
        ("num_heads: 2", "num_heads: 5", "does not divide into 5 heads"),
        ("[8, 5, 3]", "[8, 3, 5]", "do not suit stage 1"),
        ("[8, 5, 3]", "[8, 5, 3", "cannot read"),
        ("!apply:random.seed", "!!python/object/apply:random.seed", "cannot read"),
    ],
)
def test_faulty_settings_are_named(copy, old, new, message):
    (copy / SETTINGS).write_text((copy / SETTINGS).read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=message):
        load(copy)


def test_settings_call_nothing(copy):
    with (copy / SETTINGS).open("a") as file:
        file.write(f"made: !apply:os.mkdir ['{copy / 'made'}']\n")
    load(copy)
    assert not (copy / "made").exists()
