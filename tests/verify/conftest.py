import gc
import json
import shutil
import sys
import warnings
from types import SimpleNamespace

import pytest

from inlaid.cli import main
from tests import tiny
from tests.families import aria, ernie, gemma4, granite, inkling, qwen2, qwen3_5, qwen3_vl

WRITERS = {
    "aria": aria.write,
    "ernie": ernie.write,
    "gemma4": gemma4.write,
    "granite": granite.write,
    "idefics3": lambda folder: tiny.smolvlm(folder, "idefics3"),
    "inkling": inkling.write,
    "llama": tiny.text_model,
    "qwen2": qwen2.write,
    "qwen3": lambda folder: tiny.text_model(folder, "qwen3", head_dim=20),
    "qwen3_5": qwen3_5.write,
    "qwen3_vl": qwen3_vl.write,
    "smolvlm": tiny.smolvlm,
}


@pytest.fixture(scope="package", autouse=True)
def _small_heap():
    """Each run collects garbage, which would walk all that other tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="package")
def written():
    return {}


@pytest.fixture
def checkpoint(written, tmp_path_factory, tmp_path):
    """Gives a family's tiny checkpoint, in a folder that the test may change."""

    def copy(family):
        if family not in written:
            written[family] = tmp_path_factory.mktemp(family)
            WRITERS[family](written[family])
        return shutil.copytree(written[family], tmp_path / family)

    return copy


@pytest.fixture
def verify(monkeypatch, capsys):
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)

    def run(folder, *arguments, precision="fp32", as_json=True):
        flags = ["-m", folder, "--device", "cpu", "--precision", precision, *["--json"] * as_json]
        monkeypatch.setattr(sys, "argv", ["inlaid", "verify", *map(str, [*flags, *arguments])])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        stages = json.loads(out)["stages"] if out and as_json else []
        return SimpleNamespace(
            status=exit_info.value.code or 0,
            out=out,
            err=err,
            stages=stages,
            failed=[(s["input"], s["stage"]) for s in stages if not s["agrees"]],
        )

    return run
