"""Lists a folder's files and embeds them. One that cannot be read is skipped."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from inlaid import progress
from inlaid.cancellation import Cancelled
from inlaid.errors import InlaidError, InputError
from inlaid.prompt import Part
from inlaid.tasks.embed import Embedder

Skip = Callable[[InlaidError], None]  # Told of each file or folder that is left out, and why.
Source = tuple[str, Callable[[], Part]]  # Its name, and how to open it.


def files_under(folder: str, skip: Skip) -> Iterator[str]:
    """Yield the files at any depth, sorted, without hidden ones or those in linked folders."""
    pending = [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as listed:
                entries = sorted(listed, key=attrgetter("name"))
        except OSError as error:
            skip(unreadable(error))
            continue
        folders = []
        for entry in entries:
            if entry.name[0] == ".":
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry):  # noqa: PTH113
                yield entry.path
            elif not os.path.isdir(entry):  # noqa: PTH112 (never raises)
                # Reading a pipe or a device might never end.
                skip(InputError(f"{entry.path}: is a broken link, or no ordinary file"))
        pending += reversed(folders)


def named(name: str, error: InlaidError) -> InlaidError:
    """The error, with the file's name before it unless its reader has said that."""
    return error if name[-40:] in str(error) else type(error)(f"{name}: {error}")


def unreadable(error: OSError) -> InputError:
    return InputError(f"{error.filename or 'a file'}: {error.strerror}")


def vectors_of(
    sources: Sequence[Source], embedder: Embedder, skip: Skip
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Yield the index and vector of each source. Those that fail are passed to `skip`."""
    report = progress.callback.get()
    with closing(embedder.each(sources, read=lambda source: source[1]())) as outcomes:
        for index, outcome in enumerate(outcomes):
            report("Embedding", index + 1, len(sources))
            if isinstance(outcome, Cancelled):  # No fault of the file.
                raise outcome
            if not isinstance(outcome, InlaidError):
                yield index, outcome.values
            else:
                skip(named(sources[index][0], outcome))
