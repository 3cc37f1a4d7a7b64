"""A handful of coarse ops, in plain torch, on native kernels and on a GPU's."""

import os
import warnings

import torch

from inlaid.errors import InputError, one_line
from inlaid.ops.base import (
    BYTES,
    PAGE_TOKENS,
    Activation,
    AttentionMetadata,
    Cache,
    Codes,
    Experts,
    Heads,
    Matrix,
    Norm,
    Ops,
    Precision,
    Rotation,
    float_type,
    pages_for,
    unquantized,
)
from inlaid.ops.portable import TorchOps
from inlaid.ops.transfer import upload

__all__ = [
    "BYTES",
    "PAGE_TOKENS",
    "Activation",
    "AttentionMetadata",
    "Cache",
    "Codes",
    "Experts",
    "Heads",
    "Matrix",
    "Norm",
    "Ops",
    "Precision",
    "Rotation",
    "float_type",
    "instruction_sets",
    "pages_for",
    "select_ops",
    "unquantized",
    "upload",
]


def instruction_sets() -> list[str]:
    """Those that the kernels were built for and this CPU runs, fastest first."""
    try:
        from inlaid.ops.native import INSTRUCTION_SETS
    except ImportError:
        return []
    return list(INSTRUCTION_SETS)


def select_ops(device: str, threads: int) -> Ops:
    """The fastest back end for `device`, or on a CPU the one that `INLAID_ISA` names."""
    target = _open_device(device)
    forced = os.environ.get("INLAID_ISA", "").lower()
    if target.type == "cuda" and forced != "torch":
        return _cuda_ops(target, may_leave=device == "auto") or select_ops("cpu", threads)
    if target.type != "cpu" or forced == "torch":
        return TorchOps(target)
    available = instruction_sets()
    if forced and forced not in available:
        choices = ", ".join([*available, "torch"])
        raise InputError(f"INLAID_ISA={forced!r} cannot run here; choose from {choices}")
    if not available:
        warnings.warn(
            "Inlaid's native kernels were not built or do not suit this CPU, so the slower torch "
            "ops will run. Building them takes a C++20 compiler with OpenMP; they need AVX2, or "
            "NEON with dot products.",
            RuntimeWarning,
            stacklevel=1,
        )
        return TorchOps(target)
    from inlaid.ops.native import NativeOps

    return NativeOps(forced or available[0], threads)


def _cuda_ops(device: torch.device, may_leave: bool) -> Ops | None:
    """The Triton kernels if they pass their check, else the torch ops. None stands for the CPU,
    if the check has left the device unusable and the caller `may_leave` it."""
    was_reached = False
    try:
        from inlaid.ops.gpu import GpuOps, agreement, launch

        launch.require_support(device)
        was_reached = True
        agreement.require_agreement(GpuOps(device))
        return GpuOps(device)
    except Exception as error:  # Triton builds its driver on first use, and can fail in any way.
        cause = one_line(error)
    if not was_reached or _responds(device):
        line = f"Triton cannot run on {device}, so the slower torch ops will: {cause}"
        warnings.warn(line, RuntimeWarning, stacklevel=1)
        return TorchOps(device)
    line = (
        f"{device} is unusable in this process, since {cause}; "
        "set INLAID_ISA=torch to use it without Triton"
    )
    if not may_leave:
        raise InputError(line)
    warnings.warn(f"the CPU will run the model: {line}", RuntimeWarning, stacklevel=1)
    return None


def _responds(device: torch.device) -> bool:
    """After a kernel's illegal access to memory, CUDA fails every later call of the process."""
    try:
        torch.zeros(1, device=device).cpu()
    except RuntimeError:
        return False
    return True


def _open_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError):
        raise InputError(f"device {name!r} is not available here; try 'cpu' or 'auto'") from None
