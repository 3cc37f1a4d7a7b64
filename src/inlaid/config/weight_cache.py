"""Whether a model's packed weights are cached, where, and under what name."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from inlaid.errors import InputError
from inlaid.models.family import Family
from inlaid.ops import Ops
from inlaid.scheduling.memory import parse_size
from inlaid.weights.stamps import FileLog

if TYPE_CHECKING:
    from inlaid.weights.cache import WeightCache

FOLDER, SIZE = "INLAID_WEIGHT_CACHE", "INLAID_WEIGHT_CACHE_SIZE"
DEFAULT_SIZE = "32GiB"
MIN_BYTES = 64 << 20  # Fewer weights are packed in a moment.
# How their names begin. On a network, another machine can take a mapped file away, which kills the
# process. In tmpfs, the entry would go on taking memory after the process has ended.
UNFIT_FILE_SYSTEMS = (
    *("9p", "afp", "afs", "beegfs", "ceph", "cifs", "fuse", "gpfs", "lustre", "nfs", "panfs"),
    *("ramfs", "smb", "tmpfs", "virtiofs", "wekafs"),
)


def weight_cache_for(
    family: Family,
    ops: Ops,
    weights: int,
    logs: Sequence[FileLog],
    options: object,
    threads: int,
) -> "WeightCache | None":
    """`options` are all that `build` depends on, besides the code and the files in `logs`."""
    path, limit = _folder(), parse_size(os.environ.get(SIZE) or DEFAULT_SIZE, SIZE)
    # What a family from another package reads and computes, no key can follow.
    is_own = type(family).__module__.startswith("inlaid.")
    if not (path and limit and is_own and ops.kernels_file and weights >= MIN_BYTES):
        return None
    user = None
    if sys.platform != "win32":
        user = os.geteuid()
    asked = [[log.location for log in logs], options, ops.name, str(ops.kernels_file), user]
    try:
        identity = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:32]
    except (TypeError, ValueError):  # An option is no plain data.
        return None
    from inlaid.weights.cache import CacheFolder, WeightCache  # An NPU board does without xxhash.

    return WeightCache(CacheFolder(path, limit), identity, logs, ops, threads)


def _folder() -> Path | None:
    chosen = os.environ.get(FOLDER)
    if chosen and chosen.lower() == "off":
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "inlaid", "weights")
    path = Path(os.path.expanduser(chosen or default))  # noqa: PTH111 (never raises)
    if not chosen:
        return path if path.is_absolute() and _is_on_local_disk(path) else None
    if not path.is_absolute():
        raise InputError(f"{FOLDER}={chosen!r:.60} is neither an absolute path nor off")
    return path


def _is_on_local_disk(path: Path) -> bool:
    try:
        kinds = {Path(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}
    except OSError:
        return False
    real = Path(os.path.realpath(path))
    kind = next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), "")
    return not kind.startswith(UNFIT_FILE_SYSTEMS)
