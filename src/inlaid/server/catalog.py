"""The models behind the port."""

import asyncio
import time

from inlaid.runtime.blueprint import Blueprint
from inlaid.runtime.service import Service
from inlaid.server.errors import ApiError
from inlaid.server.settings import Settings


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.names = list(dict.fromkeys(settings.models))
        self.created = int(time.time())
        self.loaded: dict[str, Service] = {}
        self._defaults = settings.defaults
        self._options = settings.engine_options
        self._loading: dict[str, asyncio.Task[None]] = {}
        if not settings.lazy:
            for name in self.names:
                self._load(name)

    def resolve(self, name: str | None, ability: str = "chat") -> str:
        """Without a name, the first model that has the ability."""
        if name and name not in self.names:
            message = f"the model {name[:200]!r} is not served here; these are: {self.names}"
            raise ApiError(404, message, param="model", code="model_not_found")
        able = (served for served in self.names if ability in self.abilities(served))
        return name or next(able, self.names[0])

    def abilities(self, name: str) -> list[str]:
        if service := self.loaded.get(name):
            return service.blueprint.abilities
        return [ability for ability, default in self._defaults.items() if default == name]

    async def get(self, name: str) -> Service:
        """A load is shared by all who wait for it, and outlives them. A failed one is retried."""
        if name not in self.loaded:
            if name not in self._loading or self._loading[name].done():
                self._loading[name] = asyncio.create_task(asyncio.to_thread(self._load, name))
            await asyncio.shield(self._loading[name])
        return self.loaded[name]

    def close(self) -> None:
        for service in self.loaded.values():
            service.worker.close()

    def _load(self, name: str) -> None:
        self.loaded[name] = Service(Blueprint(name, **self._options))
