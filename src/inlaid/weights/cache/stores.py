"""The stores of two builds: one writes its arrays and matrices to a file, the other maps them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future

from inlaid.ops import Matrix, Ops
from inlaid.weights.cache.file import Record, Writer
from inlaid.weights.coded import Array
from inlaid.weights.store import Store


class OutOfStep(Exception):
    """A build asked for something else than the file holds in that place."""


class WritingStore(Store):
    """One matrix is written while the next is packed. None is kept, as in a survey."""

    def __init__(self, ops: Ops, writer: Writer, thread: Executor) -> None:
        self._ops, self._writer, self._thread = ops, writer, thread
        self._pending: Future[None] | None = None

    def array(self, label: str, read: Callable[[], Array]) -> Array:
        array = read()
        self._add(Record(label, [array]))
        self.flush()  # The family may change its array.
        return array

    def matrix(self, label: str, shape: Matrix, pack: Callable[[], Matrix]) -> Matrix:
        self._add(Record(label, self._ops.export(pack())))
        return shape

    def flush(self) -> None:
        if self._pending:
            self._pending.result()

    def _add(self, record: Record) -> None:
        self.flush()
        self._pending = self._thread.submit(self._writer.add, record)


class MappedStore(Store):
    def __init__(self, ops: Ops, records: Iterator[Record]) -> None:
        self._ops, self._records = ops, records

    def array(self, label: str, read: Callable[[], Array]) -> Array:
        return self._next(label)[0]

    def matrix(self, label: str, shape: Matrix, pack: Callable[[], Matrix]) -> Matrix:
        return self._ops.restore(shape, self._next(label))

    def _next(self, label: str) -> Sequence[Array]:
        record = next(self._records, None)
        if not record or record.label != label:
            raise OutOfStep(label)
        return record.arrays
