"""Moves values between numpy, torch and a device."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def as_tensor(values: Tensor | ArrayLike) -> Tensor:
    """Shares an array's memory if it is writable. Unlike torch's own, it takes numpy's bf16."""
    if not isinstance(values, np.ndarray):
        return torch.as_tensor(values)
    array = values if values.flags.writeable else values.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(values: Tensor | NDArray[Any]) -> NDArray[Any]:
    """Shares the memory of a tensor on the CPU."""
    if not isinstance(values, Tensor):
        return values
    if values.dtype == torch.bfloat16:
        return values.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return values.detach().numpy()


def upload(values: Tensor | ArrayLike, device: torch.device) -> Tensor:
    """Does not wait for the work that is queued on `device`, nor copy what is already there."""
    tensor = as_tensor(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        # torch keeps the pinned copy until the device has read it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
