import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inlaid import ops

KERNELS = {"_attend", "_write", "_convolve", "_remember", "_mix", "_recur", "_choose", "_multiply"}
SHARED_MEMORY = 99 << 10  # The least that a program gets, from compute capability 8.0 on.


def test_the_kernels_compile_without_a_gpu(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu.compiling", "86"],
        cwd=Path(__file__).parents[2],
        env=environment,
        text=True,
    )
    names, sizes = zip(*map(str.split, printed.splitlines()), strict=True)
    assert set(names) == KERNELS
    assert max(map(int, sizes)) <= SHARED_MEMORY


def test_without_triton_the_torch_ops_take_over(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("inlaid.ops.gpu")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr("inlaid.ops.devices._open_device", torch.device)
    with pytest.warns(RuntimeWarning, match="Triton cannot run on cuda.*triton"):
        assert ops.select_backend("cuda", 1).name == "torch (cuda)"
