"""With a GPU, the kernels run on it. Without one, they run in Triton's interpreter."""

import pytest
import torch

from tests.gpu.pretend import Cuda


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("triton")
    from inlaid.ops.gpu import GpuOps

    if torch.cuda.is_available():
        return GpuOps(torch.device("cuda", 0))
    _teach_bf16(monkeypatch)
    return GpuOps(torch.device("cpu"))


def _teach_bf16(monkeypatch):
    """The interpreter multiplies the bits of bf16 as integers, and truncates where GPUs round."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    dot, cast = builder.create_dot, builder.cast_impl

    def widened_dot(self, a, b, *rest):
        if a.dtype.is_bf16():
            a, b = (cast(self, side, tl.float32) for side in (a, b))
        return dot(self, a, b, *rest)

    def rounding_cast(self, source, target):
        if not target.scalar.is_bf16():
            return cast(self, source, target)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    monkeypatch.setattr(builder, "create_dot", widened_dot)
    monkeypatch.setattr(builder, "cast_impl", rounding_cast)


@pytest.fixture
def checked_cuda(gpu, monkeypatch):
    """The pretend device. Where there is a real one, the interpreter is off and this is skipped."""
    if gpu.device.type == "cuda":
        pytest.skip("a real GPU is here")
    cuda = Cuda(waits=[], graphs=[])
    cuda.install(monkeypatch)
    monkeypatch.setattr("inlaid.ops.gpu.attention.MOST_SPLITS", 1)  # The interpreter is slow.
    return cuda


@pytest.fixture
def cuda(checked_cuda, monkeypatch):
    """Without the check of the kernels at start, which has tests of its own."""
    monkeypatch.setattr("inlaid.ops.gpu.agreement.require_agreement", lambda ops: None)
    return checked_cuda
