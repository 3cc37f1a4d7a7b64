"""The released methods of `Source` that gave torch tensors, over today's numpy ones."""

from collections.abc import Callable, Iterator

from torch import Tensor

from inlaid.ops.transfer import as_array, as_tensor
from inlaid.weights import Source


def blocks(source: Source) -> Iterator[Tensor]:
    return map(as_tensor, source.arrays())


def changed(source: Source, change: Callable[[Tensor], Tensor], *shape: int) -> Source:
    return source.mapped(lambda x: as_array(change(as_tensor(x)).cpu()), *shape)
