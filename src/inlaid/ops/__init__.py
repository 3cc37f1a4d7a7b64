"""A handful of coarse ops, in plain torch, on native kernels and on a GPU's."""

import os
import warnings

import torch

from inlaid.errors import InputError, one_line
from inlaid.ops.base import (
    BYTES,
    PAGE_TOKENS,
    Activation,
    Cache,
    Codes,
    Experts,
    Heads,
    Layout,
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
    "Cache",
    "Codes",
    "Experts",
    "Heads",
    "Layout",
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
        return _cuda_ops(target)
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


def _cuda_ops(device: torch.device) -> Ops:
    try:
        from inlaid.ops.gpu import GpuOps, launch

        launch.require_support(device)
    except Exception as error:  # Triton builds its driver on first use, and can fail in any way.
        warnings.warn(
            f"Triton cannot run on {device}, so the slower torch ops will: {one_line(error)}",
            RuntimeWarning,
            stacklevel=1,
        )
        return TorchOps(device)
    return GpuOps(device)


def _open_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError):
        raise InputError(f"device {name!r} is not available here; try 'cpu' or 'auto'") from None
