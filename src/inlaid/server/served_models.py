"""The models that a server offers: their names, their loading and their shared memory plan."""

import asyncio
import threading
import time

from inlaid.config import EngineConfig
from inlaid.core import client
from inlaid.errors import CheckpointError
from inlaid.models import defaults
from inlaid.scheduling.memory import format_size, share_budget
from inlaid.server.errors import ApiError
from inlaid.server.settings import Settings
from inlaid.tasks.service import Service


class ServedModels:
    def __init__(self, settings: Settings) -> None:
        self._models = models = list(dict.fromkeys(settings.models))
        self.names = models + settings.adapters
        self._bases = dict.fromkeys(settings.adapters, models[0])  # Each adapter's model.
        self.created = int(time.time())
        self.loaded: dict[str, Service] = {}
        self._defaults = settings.defaults
        self._options = settings.engine_options
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._budget = 0  # For all the models together. It is measured before the first is loaded.
        self._planned: dict[str, int] = {}  # Bytes, of the models that are loaded or loading.
        self._planning = threading.Lock()
        if not settings.lazy:
            self._load(*models)

    def resolve(self, name: str | None, ability: str = "chat") -> str:
        """Check a request's model name. Without one, choose the first model with `ability`."""
        if name and name not in self.names:
            message = f"the model {name[:200]!r} is not served here; these are: {self.names}"
            raise ApiError(404, message, param="model", code="model_not_found")
        able = (model for model in self.names if ability in self.abilities(model))
        return name or next(able, self.names[0])

    def abilities(self, name: str) -> list[str]:
        if name in self._bases:
            return [a for a in self.abilities(self._bases[name]) if a in ("chat", "generate")]
        if service := self.loaded.get(name):
            return service.config.abilities + ["read"] * service.tokenizer.has_doctags
        known = [*self._defaults.items(), ("embed", defaults.TEXT_MODEL)]
        return [ability for ability, default in known if default == name]

    async def get(self, name: str, ability: str) -> Service:
        """Return a model, and load it first if need be.

        Requests share one load, which goes on if they leave. The next request retries a failed one.
        """
        if name in self._bases and ability not in self.abilities(name):
            raise ApiError(400, f"the adapter {name!r} cannot {ability}", param="model")
        name = self._bases.get(name, name)
        if name not in self.loaded:
            if name not in self._loading or self._loading[name].done():
                self._loading[name] = asyncio.create_task(client.in_thread(self._load, name))
            await asyncio.shield(self._loading[name])
        self.loaded[name].config.require(ability)
        return self.loaded[name]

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

    def _share_memory(self, configs: dict[str, EngineConfig]) -> None:
        """Replace each model's own plan by its part of one plan for the whole server."""
        if not self._planned:
            self._budget = min(config.plan.budget for config in configs.values())
        left = self._budget - sum(self._planned.values())
        later = len(self._models) - len(self._planned) - len(configs)
        plans = share_budget([c.plan_within for c in configs.values()], left, later)
        if (needed := sum(plan.total for plan in plans)) > left:
            beside = f" beside {', '.join(self._planned)}" if self._planned else ""
            raise CheckpointError(
                f"{format_size(needed)} of memory is needed for {', '.join(configs)}, but the "
                f"budget{beside} is {format_size(left)}; serve fewer models, or use a smaller "
                "precision, or give each a budget with --memory"
            )
        for (name, config), plan in zip(configs.items(), plans, strict=True):
            config.plan, self._planned[name] = plan, plan.total
