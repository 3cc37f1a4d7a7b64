"""The server's settings, which the flags of `inlaid serve` and `inlaid batch` fill in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inlaid.errors import InputError


@dataclass(frozen=True)
class Settings:
    models: Sequence[str]
    lazy: bool = False  # Load each model at its first use, not at the start.
    defaults: Mapping[str, str] = field(default_factory=dict)  # By ability, for a lazy server.
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    media_hosts: Sequence[str] = ()
    media_folder: Path | None = None
    max_requests: int = 128
    max_body: int = 64 << 20
    client_seconds: float = 60.0  # For a client to send its body, or to take more of its answer.
    download_seconds: float = 30.0
    drain_seconds: float = 60.0
    max_upload: int = 8 << 30  # Twelve hours of CD sound.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Other names for models or adapters.

    def __post_init__(self) -> None:
        if self.engine_options.get("lora") and len(set(self.models)) != 1:
            raise InputError("an adapter belongs to one model; name that model, and no other")
        if set(self.adapters) & set(self.models):
            raise InputError("an adapter has the model's name; give it another")
        for alias, name in self.aliases.items():
            if alias in (*self.models, *self.adapters):
                raise InputError(f"the alias {alias!r} is a served model's name; give it another")
            if name not in (*self.models, *self.adapters):
                raise InputError(f"the alias {alias!r} names {name!r}, which is not served")

    @property
    def adapters(self) -> list[str]:
        """The names of the LoRA adapters. A request gives one as its `model`."""
        lora = self.engine_options.get("lora")
        return list(lora) if isinstance(lora, Mapping) else []
