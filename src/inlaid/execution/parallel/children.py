"""The followers that a leader starts on its own machine."""

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE, Popen

import torch.distributed as dist

from inlaid import child_process

FOLLOWER = "inlaid.execution.parallel.worker"


class Children:
    """When one ends, all are ended, so that none waits for it."""

    def __init__(self, processes: range, on_end: Callable[[], None]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="inlaid-")  # Only this user may enter.
        path = str(Path(self._folder.name, "store"))
        self.store = dist.FileStore(path, -1)
        self.cause = ""  # How the first of them ended.
        self._on_end = on_end
        self.processes = [
            child_process.start("-m", FOLLOWER, path, str(process), stdin=PIPE, stderr=PIPE)
            for process in processes
        ]
        self._watchers = [
            threading.Thread(target=self._watch, args=pair, name="inlaid-watch", daemon=True)
            for pair in zip(processes, self.processes, strict=True)
        ]
        for watcher in self._watchers:
            watcher.start()

    def wait(self, seconds: float) -> None:
        for watcher in self._watchers:
            watcher.join(seconds)

    def close(self) -> None:
        self._kill()
        self.wait(10)
        self._folder.cleanup()

    def _kill(self) -> None:
        for child in self.processes:
            child.kill()

    def _watch(self, number: int, child: Popen[bytes]) -> None:
        assert child.stderr
        last_words = b""
        with child:
            for line in child.stderr:
                last_words = line.strip() or last_words
            status = child.wait()
        how = f"on signal {-status}" if status < 0 else f"({last_words.decode(errors='replace')})"
        self.cause = self.cause or f"process {number} ended {how}"
        self._kill()
        self._on_end()
