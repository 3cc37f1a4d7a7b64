"""Sends tensors and objects between the processes, over torch.distributed.

The groups are this engine's own. The default group is left to the program around it.
"""

import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from inlaid.errors import InlaidError
from inlaid.weights import Share

TIMEOUT = timedelta(minutes=10)  # For a step, if a process lives but does not answer.
FOREVER = timedelta(days=3650)  # For loading, and for the next request.

_environment = threading.Lock()


def torchrun_store() -> tuple[dist.Store, int]:
    """Join the store of the torchrun job. Returns the store and this process's number."""
    store, process, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    return dist.PrefixStore(
        f"inlaid/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store
    ), process


class Communicator:
    def __init__(self, store: dist.Store, share: Share, device: torch.device, local: bool) -> None:
        """Blocks until every process has connected. If `local`, it listens only on loopback."""

        def group(name: str, member: int, size: int, timeout: timedelta, on_gpu: bool) -> Any:
            own = dist.PrefixStore(name, store)
            if on_gpu:
                if local:  # NCCL reads this at its first use, so it has to stay set.
                    os.environ["NCCL_SOCKET_IFNAME"] = _loopback()
                return dist.ProcessGroupNCCL(own, member, size, timeout)  # type: ignore[arg-type]
            with _gloo_on_loopback() if local else nullcontext():
                return dist.ProcessGroupGloo(own, member, size, timeout)

        process, size, on_gpu = share.process, share.processes, device.type == "cuda"
        self._all = group("all", process, size, TIMEOUT, on_gpu)
        self._stage = group(f"stage {share.stage}", share.rank, share.ranks, TIMEOUT, on_gpu)
        self._messages = group("messages", process, size, FOREVER, on_gpu=False)
        self._on_gpu = on_gpu

    def all_reduce(self, x: Tensor) -> None:
        self._stage.allreduce([x]).wait()

    def send(self, x: Tensor, process: int) -> None:
        self._all.send([x], process, 0).wait()

    def receive(self, x: Tensor, process: int) -> None:
        self._all.recv([x], process, 0).wait()

    def send_object(self, message: object, *processes: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for process in processes:
            for part in (torch.tensor([len(data)]), data):
                self._messages.send([part], process, 0).wait()

    def receive_object(self, process: int) -> Any:
        size = torch.tensor([0])
        self._messages.recv([size], process, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8)
        self._messages.recv([data], process, 0).wait()
        return pickle.loads(data.numpy().data)

    def abort(self) -> None:
        """End NCCL's waits. gloo's end by themselves, when the other side's sockets close."""
        if self._on_gpu:
            self._all.abort()
            self._stage.abort()


@contextmanager
def _gloo_on_loopback() -> Iterator[None]:
    """A gloo group reads its interface from the environment as it is made."""
    with _environment:
        previous = os.environ.get("GLOO_SOCKET_IFNAME")
        os.environ["GLOO_SOCKET_IFNAME"] = _loopback()
        try:
            yield
        finally:
            del os.environ["GLOO_SOCKET_IFNAME"]
            os.environ.update({} if previous is None else {"GLOO_SOCKET_IFNAME": previous})


def _loopback() -> str:
    """The name of the loopback interface, which differs by system."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in entries):
            return name
    raise InlaidError("no network interface has the address 127.0.0.1")
