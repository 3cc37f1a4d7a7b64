import pytest
import torch

from inlaid.ops import instruction_sets
from inlaid.ops.portable import TorchOps


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=instruction_sets())
def native(request):
    from inlaid.ops.native import NativeOps

    return NativeOps(request.param, threads=3)


@pytest.fixture
def twin():
    return TorchOps(torch.device("cpu"))
