"""Warns the caller of the parts of an input that were left out or changed.

Code that reads input calls `warn`. A call whose result has a `warnings` field gathers the lines
with `collected`. Anywhere else, they are issued through Python's `warnings`.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_lines: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


def warn(line: str) -> None:
    """Report one line: the input, what happened to it, and the remedy if there is one."""
    if (lines := _lines.get()) is None:
        warnings.warn(line, stacklevel=2)
    elif line not in lines:
        lines.append(line)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Gather the block's warnings, each once, in place of issuing them.

    A generator must not yield inside the block, or it would gather its consumer's warnings too.
    """
    lines: list[str] = []
    token = _lines.set(lines)
    try:
        yield lines
    finally:
        _lines.reset(token)
