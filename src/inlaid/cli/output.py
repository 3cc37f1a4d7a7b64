"""Files that a command writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from inlaid.errors import InputError


def require_writable(path: Path) -> None:
    """Before the work, so that none is done in vain."""
    with _explaining(path):
        if path.is_dir():
            raise InputError(f"{path}: is a folder; name a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"{path}: may not be written; name another file")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that was there stays whole until the new one is."""
    require_writable(path)
    with _explaining(path):
        if path.exists() and not path.is_file():  # A device or a pipe.
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        partial = target.with_name(f".{os.getpid()}.partial.{target.name[-100:]}")
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror or error})") from None
