"""The file of results, which is also the only record of how far a job has come."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inlaid.batch.journal import Journal
from inlaid.batch.lines import NOT_LOADED, Json
from inlaid.batch.request_file import RequestFile
from inlaid.errors import InputError

# A row's id holds the version of this format, its line's number, and that line's digest.
ID_PREFIX = "batch_req_v1"
ID = re.compile(rf"{ID_PREFIX}_(\d{{1,18}})_([0-9a-f]{{16}})")
ROW_START = f'{{"id": "{ID_PREFIX}'.encode()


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
    is_final: bool  # False if the next run is to try its line again.


class Results:
    def __init__(self, path: Path, requests: RequestFile) -> None:
        """Open and lock the file, and mark as done the lines that already have a row."""
        self.failed, self.warned = Count(), Count()
        self._path, self._requests, self._journal = path, requests, Journal(path)
        try:
            with self._journal.explaining():
                self._resume()
        except BaseException:
            self._journal.file.close()
            raise

    def append(self, number: int, outcome: Json) -> None:
        """Write the row of a line, unless it already has one."""
        if not self._requests.is_pending(number):
            return
        identifier = f"{ID_PREFIX}_{number}_{self._requests.digest(number):016x}"
        row: Json = {"id": identifier, "line": number, **outcome}
        if error := row["error"]:
            row["error"] = error | {"message": f"line {number}: {error['message']}", "line": number}
        self._journal.append(json.dumps(row).encode() + b"\n")
        self._count(_summary(row))

    def close(self) -> None:
        self._journal.close()

    def _count(self, row: _Row) -> None:
        self._requests.mark_done(row.number)
        self.failed.add(row.failure)
        self.warned.add(row.warning)

    def _is_current(self, row: _Row) -> bool:
        return row.is_final and row.digest == self._requests.digest(row.number)

    def _resume(self) -> None:
        """Read the rows, and drop a cut last one. A file that is not this job's is left alone."""
        whole, has_rows, has_outdated = 0, False, False
        file = self._journal.file
        file.seek(0)
        for place, text in enumerate(file, 1):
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
        if whole < os.fstat(file.fileno()).st_size:
            file.truncate(whole)
        if has_outdated:  # The errors of edited lines, and of models that did not load.
            file.seek(0)
            self._journal.rewrite(t for t in file if (r := _read_row(t)) and self._is_current(r))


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
