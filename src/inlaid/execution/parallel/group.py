"""The followers, as their leader sees them."""

import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import Tensor

from inlaid.config import EngineConfig
from inlaid.config.placement import in_torchrun
from inlaid.errors import InlaidError, InputError, one_line
from inlaid.execution.executor import ModelExecutor, Step
from inlaid.execution.parallel.children import Children
from inlaid.execution.parallel.communicator import PATIENCE, Communicator, torchrun_store
from inlaid.execution.parallel.worker import follow_in_torchrun


class WorkerGroup:
    """After any failure the processes are out of step, so every later call fails too."""

    def __init__(self, engine_config: EngineConfig) -> None:
        """Returns once they are connected, and have begun to load."""
        share = engine_config.share
        self._followers = range(1, share.processes)
        self._communicator: Communicator | None = None
        self._children: Children | None = None
        self._failure = ""
        if in_torchrun():
            _require_size(share.processes)
            follow_in_torchrun()
            store, _ = torchrun_store()
            if store.add("engines", 1) > 1:
                raise InputError("a torchrun job holds one model; start another job for this one")
        else:
            self._children = Children(self._followers, self._abort)
            store = self._children.store

        with self._together():
            store.set("engine_config", pickle.dumps(engine_config.recipe))  # type: ignore[arg-type]
            keys = [f"ready {process}" for process in self._followers]
            self._await(lambda: store.check(keys))
            self._require_silence(lambda process: store.get(f"ready {process}").decode())
            self._communicator = Communicator(
                store, share, engine_config.ops.device, local=bool(self._children)
            )
        self.share = replace(share, communicator=self._communicator)

    @property
    def failure(self) -> str:
        cause = self._failure or (self._children.cause if self._children else "")
        return cause and f"the model's processes have stopped: {cause}; load it again"

    def begin(self, pages: int, window_pages: int) -> None:
        """Returns once they have loaded, and made their caches."""
        with self._together():
            assert self._communicator
            self._communicator.tell((pages, window_pages), *self._followers)
            self._require_silence(self._communicator.hear)

    def run(self, stage: ModelExecutor, step: Step, pause: Callable[[], None] | None) -> Tensor:
        with self._together():
            assert self._communicator
            self._communicator.tell(step.moved(lambda x: x.cpu().numpy()), *self._followers)
            return stage.run(step, pause).cpu()

    def close(self) -> None:
        if self._children:
            self._children.close()
        elif self._communicator and not self._failure:
            with suppress(RuntimeError):
                self._communicator.tell(None, *self._followers)
        self._failure = self._failure or "they were closed"

    @contextmanager
    def _together(self) -> Iterator[None]:
        if self.failure:
            raise InlaidError(self.failure)
        try:
            yield
        except BaseException as error:
            cause = one_line(error)
            if self._children and isinstance(error, RuntimeError):  # Perhaps a closed socket.
                self._children.wait(1)
                cause = self._children.cause or cause
            self._failure = cause
            self.close()
            if isinstance(error, Exception):
                raise InlaidError(self.failure) from error
            raise

    def _await(self, has_happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE.total_seconds()
        while not has_happened():
            if (self._children and self._children.cause) or time.monotonic() > deadline:
                raise RuntimeError("not all of them have started")
            time.sleep(0.02)

    def _require_silence(self, complaint_of: Callable[[int], str]) -> None:
        for process in self._followers:
            if complaint := complaint_of(process):
                raise InlaidError(f"process {process} says: {complaint}")

    def _abort(self) -> None:
        if self._communicator:
            self._communicator.abort()


def _require_size(needed: int) -> None:
    if (started := int(os.environ["WORLD_SIZE"])) != needed:
        raise InputError(
            f"torchrun started {started} processes, but tensor_parallel times pipeline_parallel "
            f"is {needed}"
        )
