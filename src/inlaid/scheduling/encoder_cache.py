"""Keeps encoders' outputs by the digest of their spans, and evicts the least recently used."""

from collections import OrderedDict
from collections.abc import Container
from typing import Generic, Protocol, TypeVar


class _Measured(Protocol):
    @property
    def nbytes(self) -> int: ...


Rows = TypeVar("Rows", bound=_Measured)


class EncoderCache(Generic[Rows]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: OrderedDict[bytes, Rows] = OrderedDict()  # Least recently used first.
        self.nbytes = 0
        self.encodes = 0

    def __contains__(self, digest: object) -> bool:
        return digest in self._rows

    def __getitem__(self, digest: bytes) -> Rows:
        self._rows.move_to_end(digest)
        return self._rows[digest]

    def add(self, digest: bytes, rows: Rows) -> None:
        self._rows[digest] = rows
        self.nbytes += rows.nbytes
        self.encodes += 1

    def trim(self, needed: Container[bytes]) -> None:
        """Evicts down to the capacity. What is `needed` stays, so that every request can go on."""
        for digest in list(self._rows):
            if self.nbytes <= self._capacity:
                return
            if digest not in needed:
                self.nbytes -= self._rows.pop(digest).nbytes
