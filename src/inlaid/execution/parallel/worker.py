"""A process that holds its share of a decoder, and runs the steps that it is sent."""

import os
import pickle
import sys
import threading
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from inlaid.config import EngineConfig
from inlaid.config.placement import in_torchrun
from inlaid.errors import InlaidError, one_line
from inlaid.execution.executor import ModelExecutor
from inlaid.execution.parallel.communicator import Communicator, torchrun_store
from inlaid.ops import upload

LEADER = 0


def follow(store: dist.Store, process: int, local: bool) -> None:
    """Until the leader closes."""
    try:
        engine_config: EngineConfig = pickle.loads(store.get("engine_config"))(process)
    except Exception as error:
        store.set(f"ready {process}", one_line(error))
        raise
    store.set(f"ready {process}", "")
    torch.set_num_threads(engine_config.threads)
    communicator = Communicator(store, engine_config.share, engine_config.ops.device, local)
    try:
        stage = ModelExecutor(
            engine_config.load(replace(engine_config.share, communicator=communicator)),
            *communicator.hear(LEADER),
        )
    except Exception as error:
        communicator.tell(one_line(error), LEADER)
        raise
    communicator.tell("", LEADER)
    while step := communicator.hear(LEADER):
        stage.run(step.moved(partial(upload, device=engine_config.ops.device)))


def follow_in_torchrun() -> None:
    """Every process of such a job runs the same program. All but the first end here."""
    if in_torchrun() and int(os.environ["RANK"]) != LEADER:
        follow(*torchrun_store(), local=False)
        raise SystemExit(0)


def main() -> None:
    """As the leader starts it on its own machine, with a pipe that closes when the leader ends."""

    def end_with_leader() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_leader, daemon=True).start()
    store = dist.FileStore(sys.argv[1], -1)
    try:
        follow(store, int(sys.argv[2]), local=True)
    except (InlaidError, RuntimeError) as error:
        sys.exit(one_line(error))


if __name__ == "__main__":
    main()
