"""Lists a folder's files and embeds them. One that cannot be read is skipped."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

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
    for parent, folders, names in os.walk(folder, onerror=lambda error: skip(unreadable(error))):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            path = os.path.join(parent, name)  # noqa: PTH118 (keeps the user's spelling)
            if os.path.isfile(path):  # noqa: PTH113 (never raises)
                yield path
            else:  # Reading a pipe or a device might never end.
                skip(InputError(f"{path}: is a broken link, or no ordinary file"))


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
            elif (name := sources[index][0])[-40:] in str(outcome):  # As the file's reader says it.
                skip(outcome)
            else:
                skip(type(outcome)(f"{name}: {outcome}"))
