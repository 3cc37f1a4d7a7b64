"""The LoRA adapters that an engine is given."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace

from inlaid.errors import InputError
from inlaid.prompt import Prompt
from inlaid.weights import Weights
from inlaid.weights.lora import Lora
from inlaid.weights.stamps import FileLog

Location = str | os.PathLike[str]
LoraOption = Location | Mapping[str, Location] | None


class Adapters:
    """One adapter that is merged into the model, or several that requests choose from by name."""

    def __init__(self, lora: LoraOption) -> None:
        self.merged = Lora.open(lora) if isinstance(lora, str | os.PathLike) else None
        named = {} if lora is None or self.merged else lora
        if not isinstance(named, Mapping) or not all(
            name and isinstance(name, str) and isinstance(location, str | os.PathLike)
            for name, location in named.items()
        ):
            raise InputError("lora must be a path, or a dictionary from names to paths")
        self.named = {name: Lora.open(location) for name, location in named.items()}

    def __bool__(self) -> bool:
        return bool(self.merged or self.named)

    @property
    def nbytes(self) -> int:
        """An estimate for the named adapters, whose factors are bf16 but padded with zeros."""
        return 4 * sum(lora.count_values() for lora in self.named.values())

    @property
    def logs(self) -> list[FileLog]:
        return [lora.log for lora in (self.merged, *self.named.values()) if lora and lora.log]

    def applied(self, weights: Weights) -> Weights:
        if self.merged:
            return weights.adapted(self.merged, tables=True)
        return weights.serving(self.named)

    def require(self, name: object) -> None:
        if name is not None and not (isinstance(name, str) and name in self.named):
            loaded = ", ".join(self.named) or "none; load some with lora={name: path}"
            raise InputError(f"there is no adapter {name!r:.60}; there are: {loaded}")

    def marked(self, prompt: Prompt, name: str | None) -> Prompt:
        """Marks a prompt with its adapter, so that the caches keep different adapters apart."""
        if name is None:
            return prompt
        spans = prompt.spans
        if self.named[name].changes_encoders:
            spans = [
                replace(s, digest=hashlib.sha256(s.digest + name.encode()).digest(), adapter=name)
                for s in spans
            ]
        return replace(prompt, spans=spans, adapter=name)
