"""A worker process: it holds a share of a decoder, and runs the steps that the driver sends."""

import os
import pickle
import sys
import threading
from dataclasses import replace

import torch.distributed as dist

from inlaid.config import EngineConfig
from inlaid.config.placement import in_torchrun
from inlaid.errors import InlaidError, one_line
from inlaid.execution.executor import ModelExecutor
from inlaid.execution.parallel.communicator import Communicator, torchrun_store
from inlaid.models import Model

DRIVER = 0


def run_worker(store: dist.Store, process: int, local: bool) -> None:
    """Load this process's share, and run steps until the driver closes the group."""
    try:
        config: EngineConfig = pickle.loads(store.get("config"))(process)
    except Exception as error:
        store.set(f"ready {process}", one_line(error))
        raise
    store.set(f"ready {process}", "")
    config.ops.enter_thread()
    communicator = Communicator(store, config.share, config.ops.device, local)
    try:
        model = config.load(replace(config.share, communicator=communicator))
        assert isinstance(model, Model)
        executor = ModelExecutor(model, *communicator.receive_object(DRIVER))
    except Exception as error:
        communicator.send_object(one_line(error), DRIVER)
        raise
    communicator.send_object("", DRIVER)
    while step := communicator.receive_object(DRIVER):
        executor.run(step.moved(config.ops.upload))


def run_torchrun_worker() -> None:
    """In a torchrun job, turn every process but the first into a worker, which never returns."""
    if in_torchrun() and int(os.environ["RANK"]) != DRIVER:
        run_worker(*torchrun_store(), local=False)
        raise SystemExit(0)


def main() -> None:
    """A worker that `LocalWorkers` started. Its stdin closes when the driver ends."""

    def end_with_driver() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_driver, daemon=True).start()
    store = dist.FileStore(sys.argv[1], -1)
    try:
        run_worker(store, int(sys.argv[2]), local=True)
    except (InlaidError, RuntimeError) as error:
        sys.exit(one_line(error))


if __name__ == "__main__":
    main()
