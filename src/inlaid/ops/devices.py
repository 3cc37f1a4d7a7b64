"""Opens a torch device, and chooses between the Triton kernels and the torch ops for it."""

import warnings

import torch

from inlaid.errors import InputError, one_line
from inlaid.ops.portable import TorchOps


def ops_for_device(name: str, threads: int, plain: bool) -> TorchOps | None:
    """None stands for the kernels on the CPU. With `plain`, the torch ops run on any device."""
    device = _open_device(name)
    if plain or device.type not in ("cpu", "cuda"):
        return TorchOps(device, threads)
    return _cuda_ops(device, threads, may_leave=name == "auto") if device.type == "cuda" else None


def _cuda_ops(device: torch.device, threads: int, may_leave: bool) -> TorchOps | None:
    """The Triton kernels if they pass their check, else the torch ops. None stands for the CPU,
    if the check has left the device unusable and the caller `may_leave` it."""
    was_reached = False
    try:
        from inlaid.ops.gpu import GpuOps, agreement, launch

        launch.require_support(device)
        was_reached = True
        agreement.require_agreement(GpuOps(device))
        return GpuOps(device, threads)
    except Exception as error:  # Triton builds its driver on first use, and can fail in any way.
        cause = one_line(error)
    if not was_reached or _responds(device):
        line = f"Triton cannot run on {device}, so the slower torch ops will: {cause}"
        warnings.warn(line, RuntimeWarning, stacklevel=1)
        return TorchOps(device, threads)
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
