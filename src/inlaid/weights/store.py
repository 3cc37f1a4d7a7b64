"""Where a build's arrays and matrices come from. `cache/stores.py` has two more stores."""

from collections.abc import Callable

from inlaid.ops import Matrix
from inlaid.weights.coded import Array


class Store:
    """Reads each array and packs each matrix anew. `label` names it within the build."""

    def array(self, label: str, read: Callable[[], Array]) -> Array:
        return read()

    def matrix(self, label: str, shape: Matrix, pack: Callable[[], Matrix]) -> Matrix:
        return pack()
