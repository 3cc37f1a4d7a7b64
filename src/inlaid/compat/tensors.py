"""Released functions and methods that gave torch tensors, over today's numpy ones."""

from torch import Tensor

from inlaid.ops import Ops, select_backend
from inlaid.ops.memory import Pool
from inlaid.ops.transfer import as_tensor


def select_ops(device: str, threads: int) -> Ops[Tensor]:
    return select_backend(device, threads).with_tensors()


def pool_tensor(pool: Pool, rows: int, width: int) -> Tensor:
    return as_tensor(pool.floats((rows, width)))
