"""From the host to a device, without waiting for the work that is queued there."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: Tensor | ArrayLike, device: torch.device) -> Tensor:
    """What is already on `device` is not copied."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        # torch keeps the pinned copy until the device has read it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
