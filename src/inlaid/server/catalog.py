"""The models behind the port."""

import asyncio
import time

from inlaid.runtime.blueprint import Blueprint
from inlaid.runtime.service import Service
from inlaid.server.errors import ApiError
from inlaid.server.settings import Settings


class Catalog:
    def __init__(self, settings: Settings) -> None:
        models = list(dict.fromkeys(settings.models))
        self.names = models + settings.adapters
        self._bases = dict.fromkeys(settings.adapters, models[0])
        self.created = int(time.time())
        self.loaded: dict[str, Service] = {}
        self._defaults = settings.defaults
        self._options = settings.engine_options
        self._loading: dict[str, asyncio.Task[None]] = {}
        if not settings.lazy:
            for name in models:
                self._load(name)

    def resolve(self, name: str | None, ability: str = "chat") -> str:
        """Without a name, the first model that has the ability."""
        if name and name not in self.names:
            message = f"the model {name[:200]!r} is not served here; these are: {self.names}"
            raise ApiError(404, message, param="model", code="model_not_found")
        able = (served for served in self.names if ability in self.abilities(served))
        return name or next(able, self.names[0])

    def abilities(self, name: str) -> list[str]:
        if name in self._bases:
            return [a for a in self.abilities(self._bases[name]) if a in ("chat", "generate")]
        if service := self.loaded.get(name):
            return service.blueprint.abilities
        return [ability for ability, default in self._defaults.items() if default == name]

    async def get(self, name: str, ability: str) -> Service:
        """A load is shared by all who wait for it, and outlives them. A failed one is retried."""
        if name in self._bases and ability not in self.abilities(name):
            raise ApiError(400, f"the adapter {name!r} cannot {ability}", param="model")
        name = self._bases.get(name, name)
        if name not in self.loaded:
            if name not in self._loading or self._loading[name].done():
                self._loading[name] = asyncio.create_task(asyncio.to_thread(self._load, name))
            await asyncio.shield(self._loading[name])
        self.loaded[name].blueprint.require(ability)
        return self.loaded[name]

    def failures(self) -> list[str]:
        """Of models that will answer no more."""
        return [s.crew.failure for s in self.loaded.values() if s.crew and s.crew.failure]

    def close(self) -> None:
        for service in self.loaded.values():
            service.worker.close()

    def _load(self, name: str) -> None:
        self.loaded[name] = Service(Blueprint(name, **self._options))
