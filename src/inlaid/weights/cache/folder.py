"""The folder of the weight cache: who may read it, how large it grows, and who writes when."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from inlaid import cancellation

if sys.platform != "win32":
    import fcntl

# An entry, or one that is being written. Other files in the folder are left alone.
OWN_FILE = re.compile(r"[0-9a-f]{32}-\d+\.(weights|\w+\.partial)")
SPARE_DISK_BYTES = 1 << 30


@dataclass(frozen=True)
class CacheFolder:
    """The entries on disk. A shared lock on a file marks it as in use."""

    path: Path
    limit: int  # In bytes.

    @contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        """The entry stays in use as long as any mapping of it lives."""
        with (path := self.path / f"{name}.weights").open("rb") as file:
            if sys.platform != "win32" and os.fstat(file.fileno()).st_uid != os.geteuid():
                raise PermissionError(f"{path.name} belongs to another user")
            _mark_in_use(file)
            yield file
        with suppress(OSError):
            os.utime(path)  # Entries are evicted in the order of their last use.

    @contextmanager
    def writing(self, name: str, size: int) -> Iterator[BinaryIO]:
        """A file of about `size` bytes, for its owner's eyes only. It becomes the entry at once, if
        the block ends without an error. It is not synced, since readers check what they find."""
        path = self.path / f"{name}.weights"
        path.unlink(missing_ok=True)
        self._make_room(size)
        if shutil.disk_usage(self.path).free < size + SPARE_DISK_BYTES:
            raise OSError("the disk is nearly full")
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                _mark_in_use(file)
                file.truncate(size)  # Other writers count it at its full size.
                yield file
                self._make_room(0)
                if sys.platform == "win32":  # It cannot rename a file that is open.
                    file.close()
                Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)

    @contextmanager
    def turn_to_write(self, name: str, patience: float) -> Iterator[None]:
        """Waits for another writer of the entry, but only for `patience` seconds, since it may have
        been suspended. Two writers at once do no harm, but for the wasted work."""
        from filelock import FileLock, Timeout  # Slow to import, and a hit does without it.

        self.path.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(self.path / f"{name}.lock", mode=0o600)
        deadline = time.monotonic() + patience
        while not lock.is_locked and time.monotonic() < deadline:
            cancellation.check()
            with suppress(Timeout):
                lock.acquire(cancellation.POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink()

    def bytes_in_use(self, except_prefix: str) -> int:
        """The size of the entries that some process has mapped. Always 0 on Windows."""
        return sum(
            stat.st_size
            for path, stat in self._files()
            if path.suffix == ".weights"
            and not path.name.startswith(except_prefix)
            and _is_in_use(path)
        )

    def _make_room(self, size: int) -> None:
        """Removes what dead writers left, and the oldest idle entries until `size` more fit."""
        files = sorted(self._files(), key=lambda x: (x[0].suffix != ".partial", x[1].st_mtime_ns))
        total = size + sum(stat.st_size for _, stat in files)
        idle = [(path, stat) for path, stat in files if not _is_in_use(path)]
        can_fit = total - sum(stat.st_size for _, stat in idle) <= self.limit
        for path, stat in idle:
            if path.suffix == ".partial" or (can_fit and total > self.limit):
                with suppress(OSError):  # Windows refuses if the file is open.
                    path.unlink(missing_ok=True)
                    total -= stat.st_size
        if total > self.limit:
            raise OSError("they do not fit within INLAID_WEIGHT_CACHE_SIZE")

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        found = []
        with suppress(OSError):
            for path in self.path.iterdir():
                if OWN_FILE.fullmatch(path.name):
                    with suppress(OSError):  # Another process may have removed it.
                        found.append((path, path.stat()))
        return found


def _mark_in_use(file: BinaryIO) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(file, fcntl.LOCK_SH)


def _is_in_use(path: Path) -> bool:
    if sys.platform != "win32":
        with suppress(OSError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False
