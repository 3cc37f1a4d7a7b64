"""The kernels on torch tensors, for code that also computes with torch between the ops."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from inlaid.ops.cpu import KernelOps
from inlaid.ops.transfer import as_array, as_tensor


class TensorOps(KernelOps[Tensor]):
    device = torch.device("cpu")

    def with_tensors(self) -> "TensorOps":
        return self

    def enter_thread(self) -> None:
        torch.set_num_threads(self._threads)

    def upload(self, values: Any) -> Tensor:
        return as_tensor(values).cpu()

    def _wrap(self, array: NDArray[Any]) -> Tensor:
        return as_tensor(array)

    def _unwrap(self, x: Any) -> NDArray[Any]:
        return as_array(x)
