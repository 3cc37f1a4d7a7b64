"""What passes between the processes, over torch.distributed.

The groups are this engine's own. The default group is left to the program around it.
"""

import os
import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from inlaid.weights import Share

PATIENCE = timedelta(minutes=10)  # With a process that lives, but does not answer within a step.
FOREVER = timedelta(days=3650)  # For loading, and for the next request.


def torchrun_store() -> tuple[dist.Store, int]:
    """And this process's number."""
    store, process, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    return dist.PrefixStore(
        f"inlaid/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store
    ), process


class Communicator:
    def __init__(self, store: dist.Store, share: Share, device: torch.device, local: bool) -> None:
        """Returns once every process has called it. If `local`, it listens only on loopback."""

        def group(name: str, member: int, size: int, timeout: timedelta, on_gpu: bool) -> Any:
            own = dist.PrefixStore(name, store)
            if on_gpu:
                if local:
                    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
                return dist.ProcessGroupNCCL(own, member, size, timeout)  # type: ignore[arg-type]
            if not local:
                return dist.ProcessGroupGloo(own, member, size, timeout)
            options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = timeout
            return dist.ProcessGroupGloo(own, member, size, options)

        process, size, on_gpu = share.process, share.processes, device.type == "cuda"
        self._all = group("all", process, size, PATIENCE, on_gpu)
        self._stage = group(f"stage {share.stage}", share.rank, share.ranks, PATIENCE, on_gpu)
        self._messages = group("messages", process, size, FOREVER, on_gpu=False)
        self._on_gpu = on_gpu

    def all_reduce(self, x: Tensor) -> None:
        self._stage.allreduce([x]).wait()

    def send(self, x: Tensor, process: int) -> None:
        self._all.send([x], process, 0).wait()

    def receive(self, x: Tensor, process: int) -> None:
        self._all.recv([x], process, 0).wait()

    def tell(self, message: object, *processes: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for process in processes:
            for part in (torch.tensor([len(data)]), data):
                self._messages.send([part], process, 0).wait()

    def hear(self, process: int) -> Any:
        size = torch.tensor([0])
        self._messages.recv([size], process, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8)
        self._messages.recv([data], process, 0).wait()
        return pickle.loads(data.numpy().data)

    def abort(self) -> None:
        """Ends any wait. gloo's waits end by themselves, when the other side's sockets close."""
        if self._on_gpu:
            self._all.abort()
            self._stage.abort()
