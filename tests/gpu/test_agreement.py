"""The check of the kernels at start, on the pretend device, with kernels that are made to fail."""

import warnings
from importlib import import_module

import pytest
import torch

from inlaid import Engine, InlaidError, ops
from tests.compare import OBSERVED, largest_gap, reference_table, table


@pytest.fixture
def auto(checked_cuda, monkeypatch):
    """Here `auto` finds the pretend device."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with checked_cuda.watching():
        yield


def spoil(monkeypatch, module, kernel, fault):
    """`fault` gets the kernel's launcher, its arguments and its constants."""
    owner = import_module(f"inlaid.ops.gpu.{module}")
    launch = owner.launch

    def spoiled(which, grid, *arguments, **constants):
        if which is not getattr(owner, kernel):
            return launch(which, grid, *arguments, **constants)
        return fault(
            lambda **changes: launch(which, grid, *arguments, **constants | changes), arguments
        )

    monkeypatch.setattr(owner, "launch", spoiled)


def crash(run, arguments):
    raise RuntimeError("out of resources: shared memory")


def nan(run, arguments):
    run()
    arguments[-1][0, 0] = torch.nan


def forgetful(run, arguments):
    run()
    arguments[3].zero_()  # The state.


def test_kernels_that_agree_are_used(auto):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert ops.select_backend("auto", 1).name == "triton (cuda:0)"


@pytest.mark.parametrize(
    ("module", "kernel", "fault", "cause"),
    [
        ("caching", "_write", crash, "cache write kernel failed in fp32 .out of resources"),
        ("caching", "_write", lambda run, _: run(GROUP=1), "cache write kernel is .* off"),
        ("attention", "_attend", lambda run, _: run(WINDOW=0), "attention kernel is .* off"),
        ("convolution", "_remember", lambda run, _: None, "convolution kernel is .* off"),
        ("recurrence", "_recur", forgetful, "delta rule kernel is .* off"),
        ("mixture", "_multiply", nan, "experts kernel gave NaN"),
    ],
    ids=["crash", "a head left unturned", "no window", "no state", "no matrix", "nan"],
)
def test_a_faulty_kernel_gives_way_to_the_torch_ops(
    auto, monkeypatch, module, kernel, fault, cause
):
    from inlaid.ops.gpu import agreement

    own = {name: check for name, check in agreement.CHECKS.items() if cause.startswith(name)}
    monkeypatch.setattr(agreement, "CHECKS", own)  # The interpreter is slow.
    spoil(monkeypatch, module, kernel, fault)
    with pytest.warns(RuntimeWarning, match=f"slower torch ops will: the {cause}"):
        assert ops.select_backend("auto", 1).name == "torch (cuda:0)"


def test_the_answer_is_right_though_a_kernel_is_wrong(auto, monkeypatch, llama):
    spoil(monkeypatch, "caching", "_write", lambda run, _: run(GROUP=1))
    with pytest.warns(RuntimeWarning, match="cache write"):
        engine = Engine(llama.folder, precision="fp32")
    with engine:
        reply = engine.generate([1, 2, 3], **OBSERVED | {"max_tokens": 2})
    assert largest_gap(table(reply), reference_table(llama.reference, reply, [1, 2, 3])) < 2e-4


def test_a_kernel_that_takes_the_device_down_leaves_the_cpu(auto, monkeypatch):
    zeros = torch.zeros

    def poisoned(*shape, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return zeros(*shape, device=device, **options)

    def illegal_access(run, arguments):
        monkeypatch.setattr(torch, "zeros", poisoned)
        poisoned(1, device="cuda")

    spoil(monkeypatch, "caching", "_write", illegal_access)
    with pytest.warns(RuntimeWarning, match="the CPU will run.*illegal memory.*INLAID_ISA=torch"):
        assert ops.select_backend("auto", 1).device == "cpu"
    with pytest.raises(InlaidError, match=r"cuda:0 is unusable.*INLAID_ISA=torch"):
        ops.select_backend("cuda", 1)
