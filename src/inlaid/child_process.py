"""Starts, limits and kills a child Python process, on Linux, macOS and Windows."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, Popen
from typing import IO

import psutil

from inlaid import cancellation

POLL_SECONDS = 0.005

Stream = int | IO[bytes]  # A file, or `subprocess.PIPE`.


def start(
    *arguments: str, stdin: Stream = DEVNULL, stdout: Stream = DEVNULL, stderr: Stream = DEVNULL
) -> Popen[bytes]:
    """Run `python *arguments`. The child imports from where this process does.

    Ctrl-C does not reach the child: this process decides when to end it.
    """
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
    return Popen(
        [sys.executable, "-P", *arguments],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Windows ignores it.
        creationflags=flags,
    )


@contextmanager
def running(*arguments: str, **streams: Stream) -> Iterator[Popen[bytes]]:
    """`start` a child, and kill it when the block ends."""
    with start(*arguments, **streams) as child:
        try:
            yield child
        finally:
            child.kill()


def wait(
    child: Popen[bytes], max_seconds: float = math.inf, max_bytes: float = math.inf
) -> int | None:
    """Return the child's exit status, or None once it passes a limit on processor time or memory.

    Raises `Cancelled` if the call in progress is cancelled.
    """
    while True:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(POLL_SECONDS)
        cancellation.check()
        seconds, nbytes = usage(child)
        if seconds > max_seconds or nbytes > max_bytes:
            return None


def usage(child: Popen[bytes]) -> tuple[float, int]:
    """The processor time that the child has taken, and the memory that it holds."""
    with suppress(psutil.Error):  # The child has just ended.
        processes = [psutil.Process(child.pid)]
        if sys.platform == "win32":  # A virtual environment's python.exe is only a launcher.
            processes += processes[0].children()
        seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
        return seconds, sum(process.memory_info().rss for process in processes)
    return 0.0, 0
