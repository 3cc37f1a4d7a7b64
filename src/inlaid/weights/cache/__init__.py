"""Keeps a model's packed weights in a file, which later starts map in place of packing again.

An entry is named after what was asked for: the model, its adapters and its options. Inside is a
key of what it was made from: the code, and every file that was looked for. An entry whose key no
longer holds is replaced. A first start writes the entry, and then loads it as a second start does.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from inlaid import notices, progress
from inlaid.errors import one_line
from inlaid.ops import Ops
from inlaid.weights.cache.code import code_digest
from inlaid.weights.cache.file import MappedFile, Writer
from inlaid.weights.cache.folder import CacheFolder
from inlaid.weights.cache.stores import MappedStore, OutOfStep, WritingStore
from inlaid.weights.stamps import FileLog, are_current
from inlaid.weights.store import Store

__all__ = ["CacheFolder", "WeightCache"]

T = TypeVar("T")

# Another writer is waited for as long as it would take at this speed, and a little longer.
SLOWEST_BYTES_PER_SECOND, EXTRA_SECONDS = 50e6, 10


class _InputsChanged(Exception):
    """The code or a file changed during the load, so nobody knows what was packed."""


@dataclass(frozen=True)
class WeightCache:
    """One model's entries, of which each process that holds a share has its own."""

    folder: CacheFolder
    identity: str  # 32 hexadecimal digits.
    logs: Sequence[FileLog]  # Of the checkpoint and the adapters.
    ops: Ops
    threads: int
    process: int = 0

    def mapped_by_other_models(self) -> int:
        """Bytes of memory that are in use, although the system counts them as cached files."""
        return self.folder.bytes_in_use(self.identity)

    def load(self, build: Callable[[Store], T], size: int) -> T:
        """Builds a model whose weights take about `size` bytes, from the entry if that can be."""
        if (code := self._current_code()) is None:
            return build(Store())
        with suppress(OutOfStep):
            if store := self._open(code, progress.callback.get()):
                return build(store)
        try:
            patience = size / SLOWEST_BYTES_PER_SECOND + EXTRA_SECONDS
            with self.folder.turn_to_write(self._name, patience):
                with suppress(OutOfStep):
                    if store := self._open(code, progress.ignore):  # Written during the wait.
                        return build(store)
                self._write(build, size, code)
                store = self._open(code, progress.ignore)
            if store:
                return build(store)
        except (_InputsChanged, OutOfStep):
            pass
        except OSError as error:
            if self.process == 0:  # The others have the same to say.
                notices.warn(
                    f"packed weights are not kept in {self.folder.path} "
                    f"({error.strerror or one_line(error)}), so each start packs them; "
                    "set INLAID_WEIGHT_CACHE to another folder, or to off"
                )
        return build(Store())

    @property
    def _name(self) -> str:
        return f"{self.identity}-{self.process}"

    def _current_code(self) -> str | None:
        """The code's digest, if the code and the files are still as this process has read them."""
        assert self.ops.kernels_file
        is_current = all(log.is_current() for log in self.logs)
        return code_digest(self.ops.kernels_file) if is_current else None

    def _open(self, code: str, report: progress.Callback) -> Store | None:
        with suppress(OSError, ValueError), self.folder.reading(self._name) as file:
            mapped = MappedFile(file)
            if mapped.key["entry"] == [self._name, code] and are_current(mapped.key["files"]):
                mapped.check(self.threads, report)
                return MappedStore(self.ops, mapped.records())
        return None

    def _write(self, build: Callable[[Store], object], size: int, code: str) -> None:
        with self.folder.writing(self._name, size) as file, ThreadPoolExecutor(1) as thread:
            store = WritingStore(self.ops, writer := Writer(file), thread)
            build(store)
            store.flush()
            if self._current_code() != code:
                raise _InputsChanged
            files = {path: stamp for log in self.logs for path, stamp in log.stamps.items()}
            writer.finish({"entry": [self._name, code], "files": files})
