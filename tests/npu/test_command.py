import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from inlaid.cli import main
from tests.npu import stand_in
from tests.npu.packages import (
    AUDIO,
    IMAGE,
    PIXELS,
    SLICE,
    TABLE,
    VIDEO,
    WIDTH,
    compile_package,
    configure,
    encoded,
    encoder,
    expected,
    noise,
)

PACKAGE = Path("package")
FILES = "--llm-axmodel-path package --prepared-inputs in.npz --meta-json meta.json"


def prepare(prompt="Query: <image>", **arrays):
    np.savez("in.npz", **arrays or {"pixel_values": noise(*PIXELS)})
    Path("meta.json").write_text(json.dumps({"prompt_meta": {"prompt": prompt}}))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    prepare()

    def run(original, flags=""):
        arguments = ["--hf-model", str(original.folder), *f"{FILES} {flags}".split()]
        monkeypatch.setattr(sys, "argv", ["inlaid", "npu-embed", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        lines = [line for line in err.splitlines() if not line.startswith("[INFO]")]
        return exit_info.value.code or 0, json.loads(out or "null"), lines

    return run


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize(
    ("mode", "name", "shape", "file"),
    [
        ("vision", "pixel_values", PIXELS, "vision_32x40"),
        ("audio", "input_features", (1, 6, 36), "audio_3s"),
        ("video", "pixel_values_frames", (3, *PIXELS), "vision_32x40"),
    ],
)
def test_every_flag_and_key(command, original, small, mode, name, shape, file, expanded):
    compile_package(PACKAGE, original.model)
    rows = encoded(noise(*shape))
    token = {"vision": IMAGE, "audio": AUDIO, "video": VIDEO if original is small else IMAGE}[mode]
    tokenizer = tokenizers.Tokenizer.from_file(str(original.folder / "tokenizer.json"))
    whole, short = (f"Query: {tokenizer.id_to_token(token) * n}?" for n in (len(rows), 1))
    prepare(whole if expanded else short, **{name: noise(*shape), "unused": np.ones(3)})
    ids = tokenizer.encode(whole).ids
    assert len(ids) == 8 + len(rows) + (original is not small)  # Nano's end of text.
    reference = expected(original.model, ids, {ids.index(token): rows})
    np.save("reference.npy", reference)
    np.save("tokens.npy", 2 * rows[None])

    status, report, _ = command(
        original,
        f"--mode {mode}_embedding --encoder-axmodel-path package/tiny_{file}.axmodel "
        f"--embed-file package/{TABLE} --slice-len {SLICE} --reference-npy reference.npy "
        "--reference-token-npy tokens.npy --save-npy a/b/vector.npy --save-token-npy c/tokens.npy",
    )
    vector, tokens = np.load("a/b/vector.npy"), np.load("c/tokens.npy")
    assert (status, vector.dtype, tokens.dtype) == (0, np.float32, np.float32)
    assert vector[0] @ reference > 0.9999
    np.testing.assert_allclose(tokens, rows[None], atol=1e-5)
    assert ("one by one" in str(report.pop("approximate", ""))) == (mode == "video")

    def comparison(cosine, difference):
        largest, mean = abs(difference).max(), abs(difference).mean()
        figures = {"cosine": cosine, "max_abs_diff": largest, "mean_abs_diff": mean}
        return pytest.approx(figures, rel=1e-5)

    assert report == {
        "hf_model": str(original.folder),
        "llm_axmodel_path": "package",
        "encoder_axmodel_path": f"package/tiny_{file}.axmodel",
        "embed_file": f"package/{TABLE}",
        "mode": f"{mode}_embedding",
        "prepared_inputs": "in.npz",
        "meta_json": "meta.json",
        "sequence_length": len(ids),
        "multimodal_token_count": len(rows),
        "shape": [1, WIDTH],
        "dtype": "float32",
        "preview": vector[0, :8].tolist(),
        "l2_norm": pytest.approx(1),
        "runtime_input_shapes": {name: list(shape)},
        "slice_len": SLICE,
        "mask_mode": "causal" if original is small else "bidirectional",
        "reference_compare": comparison(vector[0] @ reference, vector - reference),
        "reference_token_compare": comparison(1, rows),
    }


def test_the_table_may_be_an_npy_file_under_the_old_flag(command, nano):
    compile_package(PACKAGE, nano.model)
    np.save("table.npy", nano.model.embed_tokens.weight.detach().numpy())
    _, usual, _ = command(nano)
    (PACKAGE / TABLE).unlink()
    assert command(nano, "--embed-npy table.npy")[1] == usual | {"embed_file": "table.npy"}


@pytest.mark.parametrize(
    ("stated", "mode"),
    [(" Causal\n", "causal"), ("BIDIRECTIONAL", "bidirectional"), ("", "causal")],
)
def test_the_mask_mode_may_be_in_any_case(command, small, stated, mode):
    compile_package(PACKAGE, small.model)
    configure(PACKAGE, prefill_mask_mode=stated)
    assert command(small)[1]["mask_mode"] == mode


def test_a_slice_length_of_0_is_detected(command, nano):
    compile_package(PACKAGE, nano.model)
    assert command(nano, "--slice-len 0")[1]["slice_len"] == SLICE


@pytest.mark.parametrize("on_board", [True, False])
def test_buffers_are_freed_once_by_either_provider(command, nano, monkeypatch, on_board):
    compile_package(PACKAGE, nano.model)
    monkeypatch.setattr(stand_in, "on_board", on_board)
    assert (command(nano)[0], stand_in.buffers) == (0, set())


def test_saving_again_replaces_the_vector(command, nano):
    compile_package(PACKAGE, nano.model)
    np.save("vector.npy", noise(1, 5))
    assert command(nano, "--save-npy vector")[0] == 0
    assert np.load("vector.npy").shape == (1, WIDTH)


def test_approximations_are_in_the_report_and_on_stderr(command, nano):
    compile_package(PACKAGE, nano.model, multi_task=True)
    assert "approximate" not in command(nano)[1]
    prepare("Query: <audio_start><audio>", input_features=noise(1, 6, 12))
    _, report, notes = command(nano, "--approximate --task text-matching")
    slices, tokens = report["approximate"]
    assert ("no slice saw" in slices, "special tokens" in tokens) == (True, True)
    assert notes == [f"The vector is approximate: {slices}; {tokens}."]


def cut(name):
    path = PACKAGE / name
    path.write_bytes(path.read_bytes()[: -2 * WIDTH])


def layer(index):
    return PACKAGE / f"llama_p{SLICE}_l{index}_together.axmodel"


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (lambda: prepare("<image>" * 4), "", "holds 4 of the image placeholder <image>"),
        (lambda: prepare("no picture"), "", "it must hold 1 or 5"),
        (lambda: prepare("<image>" + "x" * 27), "", "33 tokens"),
        (lambda: layer(1).unlink(), "", f"lacks {layer(1).name}"),
        (lambda: layer(2).unlink(), "", f"lacks {layer(2).name}"),
        (lambda: layer(2).write_text("version git-lfs"), "", f"cannot load {layer(2)}"),
        (lambda: layer(1).write_bytes(next(PACKAGE.glob("*post*")).read_bytes()), "", "no decoder"),
        (lambda: next(PACKAGE.glob("*post*")).unlink(), "", "lacks llama_post.axmodel"),
        (lambda: cut(TABLE), "", "wrong size: 43,200 bytes, where 301 x 72"),
        (lambda: (PACKAGE / TABLE).unlink(), "", "no embedding table"),
        (lambda: np.save("t.npy", noise(301, 5)), "--embed-npy t.npy", "wrong size"),
        (lambda: cut("lora/retrieval/layer_01.bf16.bin"), "", "layer_01.bf16.bin has the wrong"),
        (lambda: (PACKAGE / "lora").rename("elsewhere"), "", "no lora/<task> folder"),
        (lambda: next(PACKAGE.glob("*merger_ret*")).unlink(), "", "it has: text_matching"),
        (lambda: prepare(pixel_values_frames=noise(0, *PIXELS)), "", "no frames"),
        (None, "--mode video_embedding", "no frames"),
        (None, "--mode audio_embedding", "needs input_features"),
        (None, "--mode smell", "vision_embedding"),
        (lambda: prepare(pixel_values=noise(6, 20)), "", "[20, 6], not [6, 20]"),
        (lambda: prepare(pixel_values=np.full(PIXELS, np.nan)), "", "finite"),
        (lambda: prepare(pixel_values=np.array([{}])), "", "Object arrays"),
        (lambda: prepare(other=noise(2)), "", "holds none of"),
        (lambda: Path("in.npz").write_text("text"), "", "in.npz as an .npz file"),
        (lambda: Path("meta.json").write_text("[]"), "", "prompt_meta.prompt"),
        (lambda: Path("meta.json").unlink(), "", "cannot read meta.json"),
        (None, "--slice-len 16", f"slices of {SLICE}, not of 16"),
        (None, "--encoder-axmodel-path none.onnx", "no encoder at none.onnx"),
        (
            lambda: encoder(Path("e.axmodel"), "pixel_values", PIXELS, noise(24, 36)),
            "--encoder-axmodel-path e.axmodel",
            "not rows of 72",
        ),
        (lambda: configure(PACKAGE, prefill_mask_mode="sliding"), "", "causal or bidirectional"),
        (lambda: configure(PACKAGE, axmodel_num="3"), "", "axmodel_num = '3'"),
        (lambda: np.save("r.npy", noise(5)), "--reference-npy r.npy", "has shape [5]"),
        (None, "--save-npy meta.json/vector.npy", "cannot be written"),
        (None, "--save-npy v.npy --save-token-npy v", "named for two outputs"),
        (lambda: np.save("ids.npy", np.arange(3)), "--save-npy ids.npy", "not a file of vectors"),
        (lambda: np.save("r.npy", noise(1, WIDTH)), "--reference-npy r.npy --save-npy r", "input"),
        (
            lambda: np.save("t.npy", noise(301, WIDTH)),
            "--embed-npy t.npy --save-token-npy t.npy",
            "is also an input",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(command, nano, damage, flags, message):
    compile_package(PACKAGE, nano.model, multi_task=True)
    if damage:
        damage()
    status, report, (line,) = command(nano, flags)
    assert (status, report) == (2, None)
    assert message in line


def test_a_missing_vendor_library_is_named(command, nano, monkeypatch):
    compile_package(PACKAGE, nano.model)
    monkeypatch.setitem(sys.modules, "axengine", None)
    status, _, (line,) = command(nano)
    assert (status, "cannot use axengine" in line, "pyaxengine" in line) == (2, True, True)


@pytest.mark.parametrize("method", ["get_outputs", "run"])
def test_handles_are_released_on_an_interrupt(command, nano, monkeypatch, method):
    def interrupt(*_, **__):
        assert stand_in.loaded
        raise KeyboardInterrupt

    compile_package(PACKAGE, nano.model)
    monkeypatch.setattr(stand_in.InferenceSession, method, interrupt)
    assert (command(nano)[0], stand_in.loaded) == (130, set())


def test_a_failure_of_the_npu_names_the_file(command, nano, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to run model.")

    compile_package(PACKAGE, nano.model)
    monkeypatch.setitem(stand_in.KINDS, "layer", fail)
    assert command(nano) == (2, None, [f"inlaid: cannot run {layer(0)}: Failed to run model."])


def test_it_runs_where_torch_cannot_be_imported(command, nano):
    compile_package(PACKAGE, nano.model)
    Path("axengine.py").write_text(Path(stand_in.__file__).read_text())
    for name in ("torch", "onnxruntime", "psutil", "safetensors", "transformers"):
        Path(f"{name}.py").write_text(f"import os; print('{name} was imported'); os._exit(1)")
    arguments = ["npu-embed", "--hf-model", nano.folder, *FILES.split()]
    out = subprocess.check_output([sys.executable, "-u", "-m", "inlaid", *arguments])
    assert json.loads(out) == command(nano)[1]
