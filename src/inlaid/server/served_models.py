"""The models that a server offers: their names, their loading and their shared memory plan."""

import asyncio
import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from inlaid import progress
from inlaid.config import EngineConfig
from inlaid.core import client
from inlaid.errors import CheckpointError
from inlaid.models.catalogue import RECOMMENDED
from inlaid.scheduling.memory import format_size, share_budget
from inlaid.server.errors import ApiError
from inlaid.server.middleware import log
from inlaid.server.settings import Settings
from inlaid.tasks.service import Service

WAIT_SECONDS = 60  # For a busy model to become idle, when another needs its memory.


class ServedModels:
    def __init__(self, settings: Settings) -> None:
        self._models = models = list(dict.fromkeys(settings.models))
        self.names = models + settings.adapters
        self.aliases = settings.aliases
        self._bases = dict.fromkeys(settings.adapters, models[0])  # Each adapter's model.
        self.created = int(time.time())
        self.loaded: dict[str, Service] = {}
        self._defaults = settings.defaults
        self._options = settings.engine_options
        self._unloads = settings.lazy
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._budget = 0  # For all the models together. It is measured before the first is loaded.
        self._planned: dict[str, int] = {}  # Bytes, of the models that are loaded or loading.
        # The progress callback of each request under way. The model used longest ago comes first.
        self._users: dict[str, list[progress.Callback]] = {name: [] for name in models}
        self._planning = threading.Condition()  # Guards the two above.
        if not settings.lazy:
            self._load(*models)

    def resolve(self, name: str | None, ability: str = "chat") -> str:
        """Check a request's model name. Without one, choose the first model with `ability`."""
        if name and (name := self.aliases.get(name, name)) not in self.names:
            message = (
                f"the model {name[:200]!r} is not served here; ask for one of "
                f"{[*self.names, *self.aliases]}, or start the server with --alias NAME=MODEL"
            )
            raise ApiError(404, message, param="model", code="model_not_found")
        able = (model for model in self.names if ability in self.abilities(model))
        return name or next(able, self.names[0])

    def abilities(self, name: str) -> list[str]:
        if name in self._bases:
            return [a for a in self.abilities(self._bases[name]) if a in ("chat", "generate")]
        if service := self.loaded.get(name):
            return service.config.abilities + ["read"] * service.tokenizer.has_doctags
        if listing := RECOMMENDED.get(name):
            return list(listing.abilities)
        return [ability for ability, default in self._defaults.items() if default == name]

    def inputs(self, name: str) -> list[str]:
        """Text, and the kinds of media that a model takes."""
        if service := self.loaded.get(self._bases.get(name, name)):
            return service.config.inputs
        return list(RECOMMENDED[name].inputs) if name in RECOMMENDED else ["text"]

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """During the block, the model is not unloaded, and its loading reports to the caller."""
        name, report = self._bases.get(name, name), progress.callback.get()
        with self._planning:
            self._users[name].append(report)
        try:
            yield
        finally:
            with self._planning:
                self._users[name] = self._users.pop(name)  # Now the most recently used.
                self._users[name].remove(report)
                self._planning.notify_all()

    async def get(self, name: str, ability: str | None) -> Service:
        """Return a model, and load it first if need be.

        Requests share one load, which goes on if they leave. The next request retries a failed one.
        """
        if name in self._bases and ability not in (None, *self.abilities(name)):
            message = f"the adapter {name!r} cannot {ability}; choose a model"
            raise ApiError(400, message, param="model")
        name = self._bases.get(name, name)
        while not (service := self.loaded.get(name)):
            if name not in self._loading or self._loading[name].done():
                self._loading[name] = asyncio.create_task(client.in_thread(self._load_late, name))
            await asyncio.shield(self._loading[name])
        if ability:
            service.config.require(ability)
        return service

    def failures(self) -> list[str]:
        """The cause of each loaded model that has stopped for good."""
        services = list(self.loaded.values())
        causes = (
            s.core.failure or (s.core.workers.failure if s.core.workers else "") for s in services
        )
        return [cause for cause in causes if cause]

    def close(self) -> None:
        for service in self.loaded.values():
            service.core.close()

    def _load_late(self, name: str) -> None:
        """Load a model at its first use, and report the progress to each request that waits."""
        with self._planning:
            users = self._users[name]

        def report(task: str, done: int, total: int) -> None:
            for callback in [*users]:
                callback(task, done, total)

        progress.callback.set(report)
        report("Loading", 0, 0)
        self._load(name)
        report("Preparing", 0, 0)

    def _load(self, *names: str) -> None:
        configs = {name: EngineConfig(name, **self._options) for name in names}
        if len(self._models) > 1 and self._options.get("memory") is None:
            with self._planning:
                self._share_memory(configs)
        for name, config in configs.items():
            try:
                self.loaded[name] = Service(config)
            except BaseException:
                with self._planning:
                    self._planned.pop(name, None)
                raise
            finally:
                with self._planning:
                    self._planning.notify_all()

    def _share_memory(self, configs: dict[str, EngineConfig]) -> None:
        """Replace each model's own plan by its part of one plan for the whole server."""
        if not self._planned:
            self._budget = min(config.plan.budget for config in configs.values())
        needed = sum(config.plan_within(0).total for config in configs.values())
        if self._unloads and needed <= self._budget:
            self._make_room(needed)
        if needed > self._left:
            raise CheckpointError(
                f"{format_size(needed)} of memory is needed for {', '.join(configs)}, but the "
                f"budget is {format_size(self._budget)}; serve fewer models, or use a smaller "
                "precision, or give each a budget with --memory"
            )
        later = len(self._models) - len(self._planned) - len(configs)
        plans = share_budget([c.plan_within for c in configs.values()], self._left, later)
        for (name, config), plan in zip(configs.items(), plans, strict=True):
            config.plan, self._planned[name] = plan, plan.total

    @property
    def _left(self) -> int:
        return self._budget - sum(self._planned.values())

    def _make_room(self, needed: int) -> None:
        """Unloads the models that have been idle longest, once that would be enough."""

        def idle() -> list[str]:
            return [
                name for name, users in self._users.items() if name in self.loaded and not users
            ]

        def is_enough() -> bool:
            return self._left + sum(self._planned[name] for name in idle()) >= needed

        if not is_enough():
            progress.callback.get()("Waiting for memory", 0, 0)
        if not self._planning.wait_for(is_enough, WAIT_SECONDS):
            raise CheckpointError(
                f"the memory for this model is in use by {', '.join(self._planned)}; try again "
                "when their requests have ended"
            )
        while self._left < needed:
            self.loaded.pop(name := idle()[0]).core.close()
            del self._planned[name]
            gc.collect()  # Its tokenizer and its caches are held in cycles.
            log.info("Unloaded %s, to make room", name)
