"""Tells whether files have changed since they were read, without reading them again."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

SECOND_NS = 10**9
# A file system's clock moves in ticks: of up to 16 ms, or 2 s where it keeps whole seconds.
TICK_NS, COARSE_TICK_NS = 20 * 10**6, 2 * SECOND_NS

Stamps = Mapping[str, str]  # By a file's path. The stamp of a missing file is empty.


def stamp_of(path: str) -> str:
    """Every write changes it: outside Windows, no program can set a file's ctime back."""
    try:
        stat = Path(path).stat()
    except (OSError, ValueError):
        return ""
    # A second write in the same tick would leave the same stamp, so that tick is waited out.
    if 0 < (wait := settled_at(stat) - time.time_ns()) <= COARSE_TICK_NS:
        time.sleep(wait / SECOND_NS)
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def settled_at(stat: os.stat_result) -> int:
    """The end of the tick in which a file last changed. On Windows, ctime is its creation."""
    changed = stat.st_mtime_ns if os.name == "nt" else stat.st_ctime_ns
    return changed + (TICK_NS if changed % SECOND_NS else COARSE_TICK_NS)


def are_current(stamps: Stamps) -> bool:
    return all(stamp_of(path) == stamp for path, stamp in stamps.items())


class FileLog:
    """Each file of a folder that was looked for, as it was before it was first read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.location = os.path.realpath(folder)
        self.stamps: dict[str, str] = {}

    def note(self, name: str) -> None:
        if (path := str(Path(self.location, name))) not in self.stamps:
            self.stamps[path] = stamp_of(path)

    def is_current(self) -> bool:
        """False too if the folder's name now leads elsewhere, as a link to the latest one may."""
        return os.path.realpath(self.folder) == self.location and are_current(dict(self.stamps))
