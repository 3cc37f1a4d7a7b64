import pytest
import torch

from inlaid.ops import instruction_sets
from inlaid.ops.portable import TorchOps
from inlaid.ops.rounding import Ranges


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=instruction_sets())
def native(request):
    from inlaid.ops.native import NativeOps

    return NativeOps(request.param, threads=3)


@pytest.fixture
def twin(native):
    ops = TorchOps(torch.device("cpu"))
    if native.name == "avx2":
        ops.ranges = Ranges(inputs=96, int4_inputs=64, weight_pairs=168)
    return ops
