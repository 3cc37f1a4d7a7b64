"""A picture that has no file of its own, such as a document's page."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import PIL.Image


@dataclass(frozen=True)
class Deferred:
    """The source of an `Image` whose pixels are made only if no cache knows its `identity`."""

    name: str
    identity: Hashable
    load: Callable[[], PIL.Image.Image]  # Gives a new, upright RGB image.
