"""Workers that are forked from one process, which has imported torch once for all of them."""

import multiprocessing
import tempfile
from pathlib import Path

import torch.distributed as dist

from inlaid.execution.parallel.worker import run_worker

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["inlaid.execution.parallel.worker"])


def work(path, number):
    run_worker(dist.FileStore(path, -1), number, local=True)


class ForkedWorkers:
    """Takes the place of `LocalWorkers`."""

    def __init__(self, numbers, _):
        self._folder = tempfile.TemporaryDirectory()
        path = str(Path(self._folder.name, "store"))
        self.store = dist.FileStore(path, -1)
        self._processes = [SERVER.Process(target=work, args=(path, n)) for n in numbers]
        for process in self._processes:
            process.start()

    @property
    def cause(self):
        return "" if all(process.is_alive() for process in self._processes) else "a worker ended"

    def wait(self, _):
        pass

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()
