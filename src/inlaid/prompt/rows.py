"""Embedding rows that a caller supplies."""

import sys

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inlaid.errors import InputError


def read_rows(name: str, given: ArrayLike, width: int) -> NDArray[np.float32]:
    """A finite `[n, width]` copy of an array, or of a torch tensor of any dtype and device."""
    torch = sys.modules.get("torch")  # A caller who has a tensor has imported torch.
    try:
        if torch and isinstance(given, torch.Tensor):
            given = given.detach().float().cpu().numpy()
        rows = np.array(given, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers") from None
    if rows.ndim == 3 and len(rows) == 1:  # A batch of one, as a model's embedding layer gives.
        rows = rows[0]
    if rows.ndim != 2 or rows.shape[1] != width:
        raise InputError(f"{name} has the shape {list(rows.shape)}; expected [n, {width}]")
    if not np.isfinite(rows).all():
        raise InputError(f"{name} holds NaN or infinite values")
    return rows
