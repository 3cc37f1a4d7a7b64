"""Files that a command writes. None is left half written, and none that a user made is lost.

A file that is already there is replaced only if a command can tell that it made it, as with
vectors. Where it cannot tell, as with subtitles, the old file is kept as a backup.
"""

import filecmp
import io
import os
import secrets
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from inlaid.cli.interrupts import cleaning_up
from inlaid.cli.terminal import note
from inlaid.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def require_writable(path: Path) -> None:
    """Refuse an output that cannot be written, before the work. Parent folders are made."""
    with _explaining(path):
        if path.is_dir():
            raise InputError(f"{path}: is a folder; name a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        needed = [path] if path.exists() else []
        if not is_stream(path):
            needed.append(_real(path).parent)  # The new file is written beside the old one.
        if not all(os.access(place, os.W_OK) for place in needed):
            raise InputError(f"{path}: may not be written; name another file")


def require_distinct(outputs: Sequence[Path], inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse an output that is, by any name or link, an input or another output."""
    read = {_identity(given) for given in inputs if given} - {None}
    written = Counter(map(_real, outputs))
    for path in outputs:
        if _identity(path) in read:
            raise InputError(f"{path}: is also an input, and would be lost; name another output")
        if written[_real(path)] > 1 and not is_stream(path):
            raise InputError(f"{path}: is named for two outputs; give each its own file")


def require_replaceable(path: Path, kind: str, is_of_kind: Callable[[BinaryIO], bool]) -> None:
    """Refuse to replace a file that holds anything but `kind`."""
    require_writable(path)
    with _explaining(path):
        if not _has_content(path):
            return
        with path.open("rb") as file:
            if not is_of_kind(file):
                raise InputError(
                    f"{path}: exists and is not {kind}, so it is not replaced; "
                    "name another output, or remove it"
                )


def require_vector_file(path: Path) -> None:
    require_replaceable(path, "a file of vectors", _holds_vectors)


def is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe, which is written to but never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113 (never raise)


def is_skipped(path: Path, skip_existing: bool) -> bool:
    """Whether `--skip-existing` leaves this output alone. If so, the user is told."""
    if skipped := skip_existing and os.path.isfile(path):  # noqa: PTH113 (never raises)
        note(f"inlaid: skipped {path}: is already there")
    return skipped


def targets_in(
    folder: Path | None, files: list[str], suffix: str, skip_existing: bool, noun: str
) -> dict[str, Path]:
    """Where in `--out-dir` to save the result of each file that is not skipped."""
    if not folder:
        if skip_existing:
            raise InputError(f"--skip-existing looks for {noun} in --out-dir; name that folder")
        return {}
    targets = [folder / f"{Path(file).stem}.{suffix}" for file in files]
    target, sharing = Counter(targets).most_common(1)[0]
    if sharing > 1:
        raise InputError(f"{sharing} {noun} would be saved as {target}; make separate runs")
    pairs = zip(files, targets, strict=True)
    wanted = {file: path for file, path in pairs if not is_skipped(path, skip_existing)}
    require_distinct(list(wanted.values()), inputs=files)
    for target in wanted.values():
        require_writable(target)
    return wanted


def as_npy(array: "NDArray[Any]") -> bytes:
    import numpy as np

    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def save(contents: Mapping[Path, bytes], backup: bool = False) -> None:
    """Write files that belong together. None is replaced until all are written."""
    with ExitStack() as stack:
        for path, data in contents.items():
            file = stack.enter_context(replacing(path, backup))
            file.write(data)
            file.flush()


@contextmanager
def replacing(path: Path, backup: bool = False) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` once it is whole. A link is followed.

    An old file with the same content is left alone. Any other passes on its permissions, and
    with `backup` is kept under another name.
    """
    require_writable(path)
    with _explaining(path):
        if is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        target = _real(path)
        draft = target.with_name(f".inlaid-{secrets.token_hex(8)}.partial")
        opened: list[io.FileIO] = []

        def discard() -> None:
            for raw in opened:  # Windows removes no open file.
                raw.close()
            draft.unlink(missing_ok=True)

        with cleaning_up(discard):
            opened.append(io.FileIO(draft, "x"))
            with io.BufferedWriter(opened[0]) as buffered:
                _copy_mode(target, draft)
                yield buffered
            if target.exists() and filecmp.cmp(target, draft, shallow=False):
                return
            kept = _back_up(path) if backup and _has_content(target) else None
            draft.replace(target)
        if kept:
            note(f"inlaid: {path} was there and differed; the old one is kept as {kept}")


def _back_up(path: Path) -> Path:
    """Keep the file as `name.bak`, or `name.2.bak` and so on. No backup is ever replaced."""
    for number in count(1):
        backup = path.with_name(f"{path.name}{f'.{number}' * (number > 1)}.bak")
        try:
            backup.touch(exist_ok=False)  # Claims the name, even against another process.
        except FileExistsError:
            continue
        try:
            shutil.move(_real(path), backup)
        except OSError:
            backup.unlink()
            raise
        break
    return backup


def _holds_vectors(file: BinaryIO) -> bool:
    """Whether `file` is an .npy file of floats."""
    from numpy.lib import format as npy

    try:
        is_first_format = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
        return read_header(file)[2].kind == "f"
    except Exception:  # A damaged header fails in numpy, tokenize or ast.
        return False


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _copy_mode(old: Path, new: Path) -> None:
    with suppress(OSError):  # There is no old file, or the file system has no permissions.
        shutil.copymode(old, new)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, it takes a loop of links.


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The device and inode of an ordinary file."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := Path(path).stat()).st_mode):
            return status.st_dev, status.st_ino
    return None


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror or error})") from None
