"""Starts and watches the worker processes on the driver's own machine."""

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE, Popen

import torch.distributed as dist

from inlaid import child_process

WORKER = "inlaid.execution.parallel.worker"


class LocalWorkers:
    """When one worker ends, the others are killed, so that none waits for it."""

    def __init__(self, processes: range, on_end: Callable[[], None]) -> None:
        # Only this user may enter it. Windows cannot remove it while the store is open.
        self._folder = tempfile.TemporaryDirectory(prefix="inlaid-", ignore_cleanup_errors=True)
        path = str(Path(self._folder.name, "store"))
        self.store = dist.FileStore(path, -1)
        self.cause = ""  # How the first worker to end did so.
        self._on_end = on_end
        self.processes = [
            child_process.start("-m", WORKER, path, str(process), stdin=PIPE, stderr=PIPE)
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
        last_line = b""
        with child:
            for line in child.stderr:
                last_line = line.strip() or last_line
            status = child.wait()
        message = last_line.decode(errors="replace") or f"status {status}"
        how = f"on signal {-status}" if status < 0 else f"({message})"
        self.cause = self.cause or f"process {number} ended {how}"
        self._kill()
        self._on_end()
