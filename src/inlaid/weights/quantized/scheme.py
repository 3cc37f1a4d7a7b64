"""What the formats have in common."""

from abc import ABC, abstractmethod

from inlaid.weights.coded import Coded
from inlaid.weights.source import Shape


class Scheme(ABC):
    @abstractmethod
    def expected(self, name: str, shape: Shape) -> Coded | None:
        """How a tensor of the decoder will be coded, as far as the config tells."""
