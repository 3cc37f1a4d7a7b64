"""Finds the line that crashes an actor, so that it fails alone.

Ray restarts an actor that dies and gives it the same lines again, without end. A supervisor in
another process counts how often each line was begun and not finished. A line that was under way in
a crash is then answered with nothing beside it, so that any further crash is its own.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray

from inlaid.batch.client import BatchClient
from inlaid.batch.lines import Client, Json, Line, LoadError, failure
from inlaid.server.settings import Settings

# The tries that a line gets (one among others, two alone), and that an actor gets to load a model.
MAX_CRASHES = 3


class Supervisor:
    """Counts the unfinished tries of each key, and stops the actors. It is an actor of its own."""

    def __init__(self) -> None:
        self._unfinished: Counter[Hashable] = Counter()
        self._actors: list[Any] = []
        self._is_stopped = False

    def enlist(self, actor: Any) -> None:
        self._actors.append(actor)
        if self._is_stopped:
            self.stop()

    def stop(self) -> None:
        """Kill every actor for good, whatever it is doing, and any that enlists later."""
        self._is_stopped = True
        while self._actors:
            ray.kill(self._actors.pop())

    def crashes(self, keys: Sequence[Hashable]) -> list[int]:
        return [self._unfinished[key] for key in keys]

    def begin(self, keys: Sequence[Hashable]) -> None:
        self._unfinished.update(keys)

    def finish(self, keys: Sequence[Hashable]) -> None:
        for key in keys:
            del self._unfinished[key]


class GuardedBatchActor:
    """The callable of `map_batches`. It turns the column `request` into `result`, beside `line`.

    If the model cannot be loaded, the column `load_error` takes the place of `result`.
    """

    def __init__(
        self,
        settings: Settings,
        supervisor: Any,
        client: Callable[[Settings], Client] = BatchClient,
    ) -> None:
        self._supervisor, self._lock, self._load_error = supervisor, _ReadWriteLock(), ""
        context = ray.get_runtime_context()
        ray.get(supervisor.enlist.remote(context.current_actor))
        this_actor = [context.get_actor_id()]  # The same after a restart.
        try:
            if self._crashes(this_actor) == [MAX_CRASHES]:
                raise LoadError(
                    f"{', '.join(settings.models)}: its actor died {MAX_CRASHES} times while "
                    "loading it; is there enough memory?"
                )
            with self._recorded(this_actor):
                self._client = client(settings)
        except LoadError as error:
            self._load_error = str(error)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        numbers = batch["line"].tolist()
        if self._load_error:
            return {"line": batch["line"], "load_error": [self._load_error] * len(numbers)}
        lines = list(zip(map(Line, numbers, batch["request"]), self._crashes(numbers), strict=True))
        with self._lock.shared():
            outcomes = self._answer([line for line, crashes in lines if not crashes])
        for line, crashes in lines:
            if crashes >= MAX_CRASHES:
                message = f"crashed its actor on each of {crashes} tries; is there enough memory?"
                outcomes[line.number] = failure(line.text, "actor_crashed", message)
            elif crashes:
                with self._lock.exclusive():
                    outcomes |= self._answer([line])
        results = np.array([json.dumps(outcomes[number]) for number in numbers], object)
        return {"line": batch["line"], "result": results}

    def _answer(self, lines: list[Line]) -> dict[int, Json]:
        with self._recorded([line.number for line in lines]):
            return dict(self._client.answer(lines))

    def _crashes(self, keys: Sequence[Hashable]) -> list[int]:
        return ray.get(self._supervisor.crashes.remote(keys))

    @contextmanager
    def _recorded(self, keys: Sequence[Hashable]) -> Iterator[None]:
        ray.get(self._supervisor.begin.remote(keys))
        try:
            yield
        finally:
            ray.get(self._supervisor.finish.remote(keys))


class _ReadWriteLock:
    """A readers-writer lock, for the calls that an actor takes at once."""

    def __init__(self) -> None:
        self._changed, self._sharing = threading.Condition(), 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharing)
            yield
