"""The driver's handle on its workers."""

import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from inlaid.config import EngineConfig
from inlaid.config.placement import in_torchrun
from inlaid.errors import InlaidError, InputError, one_line
from inlaid.execution.executor import ModelExecutor, Step
from inlaid.execution.parallel.communicator import TIMEOUT, Communicator, torchrun_store
from inlaid.execution.parallel.launcher import LocalWorkers
from inlaid.execution.parallel.worker import run_torchrun_worker
from inlaid.ops import Buffer


class WorkerGroup:
    """Runs each step in all processes.

    After any failure the processes are out of step, so every later call fails too.
    """

    def __init__(self, config: EngineConfig) -> None:
        """Start or join the workers. Returns once they are connected and have begun to load."""
        share = config.share
        self._workers = range(1, share.processes)
        self._communicator: Communicator | None = None
        self._local: LocalWorkers | None = None
        self._failure = ""
        if in_torchrun():
            _require_size(share.processes)
            run_torchrun_worker()
            store, _ = torchrun_store()
            if store.add("engines", 1) > 1:
                raise InputError("a torchrun job holds one model; start another job for this one")
        else:
            self._local = LocalWorkers(self._workers, self._abort)
            store = self._local.store

        with self._in_step():
            store.set("config", pickle.dumps(config.recipe))  # type: ignore[arg-type]
            keys = [f"ready {process}" for process in self._workers]
            self._await(lambda: store.check(keys))
            self._require_success(lambda process: store.get(f"ready {process}").decode())
            self._communicator = Communicator(
                store, share, config.ops.device, local=bool(self._local)
            )
        self.share = replace(share, communicator=self._communicator)

    @property
    def failure(self) -> str:
        cause = self._failure or (self._local.cause if self._local else "")
        return cause and f"the model's processes have stopped: {cause}; load it again"

    def begin(self, pages: int, window_pages: int, slots: int = 0) -> None:
        """Give the workers the sizes of their caches, and wait until they have loaded."""
        with self._in_step():
            assert self._communicator
            self._communicator.send_object((pages, window_pages, slots), *self._workers)
            self._require_success(self._communicator.receive_object)

    def run(self, executor: ModelExecutor, step: Step, pause: Callable[[], None] | None) -> Buffer:
        with self._in_step():
            assert self._communicator
            self._communicator.send_object(step.moved(executor.ops.download), *self._workers)
            result = executor.run(step, pause)
            executor.ops.download(result)  # A GPU reports another process's failure only here.
            return result

    def close(self) -> None:
        if self._local:
            self._local.close()
        elif self._communicator and not self._failure:
            with suppress(RuntimeError):
                self._communicator.send_object(None, *self._workers)
        self._failure = self._failure or "they were closed"

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Surrounds an exchange with the workers. A failure in it closes the group for good."""
        if self.failure:
            raise InlaidError(self.failure)
        try:
            yield
        except BaseException as error:
            cause = one_line(error)
            if self._local and isinstance(error, RuntimeError):  # Perhaps a closed socket.
                self._local.wait(1)
                cause = self._local.cause or cause
            self._failure = cause
            self.close()
            if isinstance(error, Exception):
                raise InlaidError(self.failure) from error
            raise

    def _await(self, has_happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while not has_happened():
            if (self._local and self._local.cause) or time.monotonic() > deadline:
                raise RuntimeError("not all of them have started")
            time.sleep(0.02)

    def _require_success(self, error_of: Callable[[int], str]) -> None:
        """`error_of` gives a worker's error message, or "" if it has none."""
        for process in self._workers:
            if error := error_of(process):
                raise InlaidError(f"process {process} says: {error}")

    def _abort(self) -> None:
        if self._communicator:
            self._communicator.abort()


def _require_size(needed: int) -> None:
    if (started := int(os.environ["WORLD_SIZE"])) != needed:
        raise InputError(
            f"torchrun started {started} processes, but tensor_parallel times pipeline_parallel "
            f"is {needed}"
        )
