"""Where a build's arrays and matrices come from. The weight cache has the other two stores."""

from collections.abc import Callable

from inlaid.ops import Matrix
from inlaid.weights.coded import Array


class Store:
    """Makes each from the checkpoint. `label` tells it from the build's others."""

    def array(self, label: str, read: Callable[[], Array]) -> Array:
        return read()

    def matrix(self, label: str, shape: Matrix, pack: Callable[[], Matrix]) -> Matrix:
        return pack()
