"""A file that one job at a time appends to, and that survives a kill or a power cut."""

import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from inlaid.errors import InputError

SYNC_SECONDS = 1.0  # The most work that a power cut undoes, while rows keep coming.


class Journal:
    def __init__(self, path: Path) -> None:
        """Opens and locks the file."""
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: must be a file, since it is read to resume")
        self._path, self._synced = path, time.monotonic()
        with self.explaining():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file = self._open_alone(path)

    def append(self, data: bytes) -> None:
        with self.explaining():
            self.file.write(data)
            self.file.flush()
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self.file.fileno())
                self._synced = time.monotonic()

    def rewrite(self, pieces: Iterable[bytes]) -> None:
        """Replaces the content in one step, and keeps the lock. `pieces` may read from `file`."""
        target = self._path.resolve()
        partial = target.with_name(f".partial.{target.name[-100:]}")
        with self.explaining(), self.file as old:
            new = self._open_alone(partial)
            try:
                new.truncate(0)
                shutil.copymode(target, partial)
                new.writelines(pieces)
                new.flush()
                os.fsync(new.fileno())
                if sys.platform == "win32":  # It renames no open file, another job's included.
                    old.close()
                    new.close()
                partial.replace(target)
                self.file = self._open_alone(target) if new.closed else new
            except BaseException:
                with suppress(OSError):
                    new.close()
                partial.unlink(missing_ok=True)
                raise

    def close(self) -> None:
        if not self.file.closed:
            with self.explaining(), self.file:
                os.fsync(self.file.fileno())

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self._path}: cannot be written ({error.strerror})") from None

    def _open_alone(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        with suppress(OSError):  # Some network file systems have no locks.
            if not lock_descriptor(file.fileno(), blocking=False):
                file.close()
                raise InputError(f"{self._path}: another job is writing to it")
        return file
