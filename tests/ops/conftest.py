import pytest
import torch

from inlaid.ops import instruction_sets
from inlaid.ops.portable import TorchOps
from inlaid.ops.rounding import Range, Ranges


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=instruction_sets())
def native(request):
    from inlaid.ops.tensors import TensorOps

    return TensorOps(request.param, threads=3)


@pytest.fixture
def twin(native):
    ops = TorchOps(torch.device("cpu"))
    if native.name in ("avx2", "avx512bw"):
        ops.ranges = Ranges(
            weights=Range(run_length=215),
            inputs=Range(pair_peak=127, run_length=149, scales_runs=True),
            int4_inputs=Range(64),
            int4_in_groups=True,
        )
    return ops
