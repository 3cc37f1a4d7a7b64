"""The file of results, which is also the only record of how far a job has come."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import lock_descriptor

from inlaid.batch.lines import NOT_LOADED, Json
from inlaid.batch.request_file import RequestFile
from inlaid.errors import InputError

# A row's id holds the version of this format, its line's number, and that line's digest.
ID_PREFIX = "batch_req_v1"
ID = re.compile(rf"{ID_PREFIX}_(\d{{1,18}})_([0-9a-f]{{16}})")
ROW_START = f'{{"id": "{ID_PREFIX}'.encode()
SYNC_SECONDS = 1.0  # The most work that a power cut undoes, while rows keep coming.


@dataclass
class Count:
    """A count of the rows that have a message, and the first such message."""

    rows: int = 0
    first: str = ""

    def add(self, message: str) -> None:
        self.rows += bool(message)
        self.first = self.first or message


class _Row(NamedTuple):
    number: int  # Of its line.
    digest: int
    failure: str
    warning: str  # The first of its warnings.
    is_final: bool


class Results:
    def __init__(self, path: Path, requests: RequestFile) -> None:
        """Open and lock the file, and mark as done the lines that already have a row."""
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: must be a file, since it is read to resume")
        self.failed, self.warned = Count(), Count()
        self._path, self._requests = path, requests
        self._synced = time.monotonic()
        with self._explaining():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._open_alone(path)
            try:
                self._resume()
            except BaseException:
                self._file.close()
                raise

    def append(self, number: int, outcome: Json) -> None:
        """Write the row of a line, unless it already has one."""
        if not self._requests.is_pending(number):
            return
        identifier = f"{ID_PREFIX}_{number}_{self._requests.digest(number):016x}"
        row: Json = {"id": identifier, "line": number, **outcome}
        if error := row["error"]:
            row["error"] = error | {"message": f"line {number}: {error['message']}", "line": number}
        with self._explaining():
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self._count(_summary(row))

    def close(self) -> None:
        with self._explaining(), self._file:
            os.fsync(self._file.fileno())

    def _count(self, row: _Row) -> None:
        self._requests.mark_done(row.number)
        self.failed.add(row.failure)
        self.warned.add(row.warning)

    def _is_current(self, row: _Row) -> bool:
        return row.is_final and row.digest == self._requests.digest(row.number)

    def _resume(self) -> None:
        """Read the rows, and drop a cut last one. A file that is not this job's is left alone."""
        whole, has_rows, has_outdated = 0, False, False
        self._file.seek(0)
        for place, text in enumerate(self._file, 1):
            is_cut = not text.endswith(b"\n")
            # A power cut can leave zeros in a row. Other files may begin with them too.
            start = text.partition(b"\0")[0] if has_rows else text.rstrip(b"\0")
            if is_cut and ROW_START.startswith(start[: len(ROW_START)]):
                break
            whole += len(text)
            if text.isspace():
                continue
            if is_cut or not (row := _read_row(text)):
                raise InputError(
                    f"{self._path}: its line {place} is not a result of inlaid batch; "
                    "name another --out, or remove that line"
                )
            has_rows = True
            if self._is_current(row):
                self._count(row)
            elif row.failure:
                has_outdated = True
            else:
                raise InputError(
                    f"{self._path}: its line {place} is not for line {row.number} of "
                    f"{self._requests.name} as that is now, or is from another --model; "
                    "name another --out"
                )
        if whole < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(whole)
        if has_outdated:
            self._drop_outdated()

    def _drop_outdated(self) -> None:
        """Rewrite the file without the errors of edited lines, and of models that did not load."""
        target = self._path.resolve()
        partial = target.with_name(f".partial.{target.name[-100:]}")
        with self._file as old:
            self._file = self._open_alone(partial)
            try:
                self._file.truncate(0)
                shutil.copymode(target, partial)
                old.seek(0)
                for text in old:
                    if (row := _read_row(text)) and self._is_current(row):
                        self._file.write(text)
                self._file.flush()
                os.fsync(self._file.fileno())
                if sys.platform == "win32":  # It renames no open file, another job's included.
                    old.close()
                    self._file.close()
                partial.replace(target)
                if self._file.closed:
                    self._file = self._open_alone(target)
            except BaseException:
                self._file.close()
                partial.unlink(missing_ok=True)
                raise

    def _open_alone(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        with suppress(OSError):  # Some network file systems have no locks.
            if not lock_descriptor(file.fileno(), blocking=False):
                file.close()
                raise InputError(f"{self._path}: another job is writing to it")
        return file

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self._path}: cannot be written ({error.strerror})") from None


def _read_row(text: bytes) -> _Row | None:
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return _summary(json.loads(text))
    return None


def _summary(row: Json) -> _Row:
    if not (found := ID.fullmatch(row["id"])):
        raise ValueError("the id is not of this format")
    number, error = int(found[1]), row["error"] or {}
    warnings = (row.get("response") or {}).get("body", {}).get("warnings")
    return _Row(
        number,
        digest=int(found[2], 16),
        failure=error.get("message", ""),
        warning=f"line {number}: {warnings[0]}" if warnings else "",
        is_final=error.get("code") != NOT_LOADED,
    )
