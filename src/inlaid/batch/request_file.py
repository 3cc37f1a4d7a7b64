"""A file of requests, and which of its lines still await a result."""

import codecs
import hashlib
import json
import sqlite3
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from io import TextIOWrapper
from itertools import repeat
from pathlib import Path

from inlaid.batch.lines import BadLine, Line, Request, parse
from inlaid.errors import InputError

# No decoder yields a lone surrogate, so one can stand for bytes that are not text.
UNDECODABLE = "\udc80"
codecs.register_error("inlaid-mark", lambda error: (UNDECODABLE, error.end))


class RequestFile:
    """Keeps nine bytes for each line, and reads a line's text from the file when it is needed."""

    def __init__(self, path: Path, longest: int, models: Sequence[str]) -> None:
        """A line's digest covers `models`, so that results from others are told apart."""
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: must be a file, since it is read more than once")
        self.name, self._path, self._longest = str(path), path.absolute(), longest
        self._salt = json.dumps(list(models)).encode()
        self._digests = array("Q")  # By line number, and 0 for a blank line.
        for line in self._read():
            self._digests.extend(repeat(0, line.number - len(self._digests)))
            self._digests.append(self._digest(line))
        self._pending = bytearray(map(bool, self._digests))
        self.total = self.left = sum(self._pending)
        if not self.total:
            raise InputError(f"{path}: is empty; put one request on each line")

    def digest(self, number: int) -> int:
        return self._digests[number] if number < len(self._digests) else 0

    def is_pending(self, number: int) -> bool:
        return number < len(self._pending) and bool(self._pending[number])

    def mark_done(self, number: int) -> None:
        self.left -= self._pending[number]
        self._pending[number] = False

    def __iter__(self) -> Iterator[Line]:
        """Yield the pending lines, except those that were edited after the job began."""
        for line in self._read():
            if self.is_pending(line.number) and self._digest(line) == self.digest(line.number):
                yield line

    def validated(self) -> Iterator[tuple[int, Request | BadLine]]:
        """Yield the request or the fault of every line, pending or not."""
        with closing(sqlite3.connect("")) as seen:  # A temporary file, behind a small cache.
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for line in self._read():
                try:
                    yield line.number, self._validate(line, seen)
                except BadLine as fault:
                    yield line.number, fault

    def _validate(self, line: Line, seen: sqlite3.Connection) -> Request:
        if len(line.text) > self._longest:
            raise BadLine("line_too_long", f"is over {self._longest:,} characters (--max-body)")
        if UNDECODABLE in line.text:
            raise BadLine("invalid_encoding", "has bytes that are not text; save the file as UTF-8")
        request = parse(line.text)
        key = json.dumps(request.custom_id)
        if first := seen.execute("SELECT line FROM ids WHERE id = ?", [key]).fetchone():
            message = f"has the same custom_id as line {first[0]}"
            raise BadLine("duplicate_custom_id", message, request.custom_id)
        seen.execute("INSERT INTO ids VALUES (?, ?)", [key, line.number])
        return request

    def _digest(self, line: Line) -> int:
        content = self._salt + line.text.encode(errors="surrogatepass")
        return int.from_bytes(hashlib.sha256(content).digest()[:8]) or 1

    def _read(self) -> Iterator[Line]:
        """Yield the lines that are not blank. One that is too long is cut just past the limit."""
        try:
            with self._path.open("rb") as raw:
                encoding = json.detect_encoding(raw.peek(4)[:4])
                file = TextIOWrapper(raw, encoding, "inlaid-mark")
                for number, text in enumerate(
                    iter(lambda: file.readline(self._longest + 1), ""), 1
                ):
                    if len(text) > self._longest and not text.endswith("\n"):
                        while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                            pass
                        yield Line(number, text)
                    elif text := text.lstrip("\ufeff").strip():  # Joined files have several BOMs.
                        yield Line(number, text)
        except OSError as error:
            raise InputError(f"{self.name}: cannot be read ({error.strerror})") from None
