# mypy: disable-error-code="import, no-untyped-def, no-untyped-call, untyped-decorator"
"""Starting a Triton kernel."""

from typing import Any

import torch
import triton
from torch import Tensor

OLDEST_ARCHITECTURE = 80  # The first with products in bf16.


def require_support(device: torch.device) -> None:
    """Raises whatever keeps Triton from this device, such as the lack of a C compiler."""
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    if target.backend != "cuda" or target.arch < OLDEST_ARCHITECTURE:
        raise RuntimeError("the kernels need an NVIDIA GPU of compute capability 8.0 or more")


def block(size: int, most: int | None = None) -> int:
    """The side of a tile that covers `size`, unless that passes `most`. Products need 16."""
    return max(16, triton.next_power_of_2(min(size, most or size)))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if any(tensor.shape[-1] > 1 and tensor.stride(-1) != 1 for tensor in tensors):
        raise ValueError("a kernel needs the values of each row side by side")
    with torch.cuda.device_of(tensors[0]):  # Triton launches on the thread's current device.
        kernel[grid](*arguments, **constants)
