"""Reads a checkpoint's tensors by the model's names for them, with progress and cancellation."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from inlaid import cancellation, progress
from inlaid.ops import Codes
from inlaid.weights.coded import Array
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import Stored, Tensors

Block = TypeVar("Block", Array, Codes)


class Reader:
    def __init__(self, files: Tensors, stored: Mapping[str, Stored], total: int) -> None:
        """`total` is the number of values that will be read."""
        self._files, self._stored = files, stored
        self._report, self._done, self._total = progress.callback.get(), 0, total

    def source(self, name: str, shape: Shape) -> Source:
        tensor = self._stored[name]
        if coded := self._files.coded(tensor):
            coded = replace(coded, read=partial(self._reported, coded.read))
        return Source(shape, partial(self._reported, partial(self._files.blocks, tensor)), coded)

    def mapped(self, name: str) -> Array:
        return self._files.mapped(self._stored[name])

    def finish(self) -> None:
        """Completes the progress, which is short if tensors were cached or replaced."""
        if self._done < self._total:
            self._report("Loading", self._total, self._total)

    def _reported(
        self, read: Callable[[int, int], Iterator[Block]], first: int, end: int
    ) -> Iterator[Block]:
        for block in read(first, end):
            cancellation.check()
            yield block
            self._done += (block.codes if isinstance(block, Codes) else block).size
            self._report("Loading", min(self._done, self._total), self._total)
