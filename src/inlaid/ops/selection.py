"""Chooses a back end, and imports torch only if that back end needs it."""

import ctypes
import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from inlaid.errors import InputError
from inlaid.ops import self_check
from inlaid.ops.base import Ops

NO_KERNELS = (
    "Inlaid's native kernels were not built or do not suit this CPU (building them takes a C++20 "
    "compiler; they need AVX2, or NEON with dot products)"
)


def has_torch() -> bool:
    return find_spec("torch") is not None


def require_torch(purpose: str) -> None:
    """Call it before importing a module that imports torch."""
    if not has_torch():
        raise InputError(f"{purpose} needs torch, which is not installed; run `pip install torch`")


def instruction_sets() -> list[str]:
    """The instruction sets that the kernels were built for and this CPU runs, fastest first."""
    try:
        from inlaid.ops.cpu import INSTRUCTION_SETS
    except ImportError:
        return []
    return list(INSTRUCTION_SETS)


def select_backend(device: str, threads: int) -> Ops[Any]:
    """The fastest back end for `device`, or on a CPU the one that `INLAID_ISA` names."""
    forced = os.environ.get("INLAID_ISA", "").lower()
    is_cpu = device == "cpu" or (device == "auto" and not _may_have_gpu())
    if forced == "torch" or not is_cpu:
        require_torch("INLAID_ISA=torch" if is_cpu else f"device {device!r}")
        from inlaid.ops.devices import ops_for_device

        if ops := ops_for_device(device, threads, plain=forced == "torch"):
            return ops
    available = instruction_sets()
    if forced and forced not in available:
        choices = ", ".join([*available, "torch"])
        raise InputError(f"INLAID_ISA={forced!r} cannot run here; choose from {choices}")
    for isa in [forced] if forced else available:
        from inlaid.ops.cpu import CpuOps

        kernels = CpuOps(isa, threads)
        if isa not in self_check.EMULATED_ONLY or not (fault := self_check.find_fault(kernels)):
            return kernels
        message = f"the {isa} kernels are wrong on this CPU and will not run: {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    require_torch(f"{NO_KERNELS}, and running without them")
    warnings.warn(f"{NO_KERNELS}, so the slower torch ops will run", RuntimeWarning, stacklevel=1)
    from inlaid.ops.devices import ops_for_device

    ops = ops_for_device("cpu", threads, plain=True)
    assert ops
    return ops


def _may_have_gpu() -> bool:
    """Importing torch takes seconds, so it is asked only where NVIDIA's or AMD's driver is."""
    if not has_torch():
        return False
    if "torch" in sys.modules or Path("/dev/kfd").exists():
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
