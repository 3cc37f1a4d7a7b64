"""Checkpoints whose layers are in several formats, as compressed-tensors and ModelOpt save them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from inlaid.weights.coded import Coded
from inlaid.weights.quantized.scheme import Parts, Scheme
from inlaid.weights.source import Shape, Source

# A config names modules as transformers has them in memory, which is not always as they are stored.
BODIES = ("model", "model.language_model", "model.text_model")


class Group:
    """A format, and the modules that a config gives it: by name, by `re:` pattern or by class."""

    def __init__(self, scheme: Scheme, targets: Sequence[str]) -> None:
        self.scheme = scheme
        self._names = set(targets)
        self._patterns = [re.compile(t.removeprefix("re:")) for t in targets if t.startswith("re:")]

    def closeness(self, name: str) -> int:
        """How closely the group targets a tensor: 3 by name, 2 by pattern, 1 by class, or 0."""
        module = name.removesuffix(".weight")
        _, layers, rest = module.partition(".layers.")
        aliases = {module, *(body + layers + rest for body in BODIES if layers)}
        if aliases & self._names:
            return 3
        if any(pattern.match(alias) for pattern in self._patterns for alias in aliases):
            return 2
        return int("Linear" in self._names)


class Mixed(Scheme):
    """A layer is read by the closest group whose format its tensors fit."""

    def __init__(self, settings: Mapping[str, Any], groups: Sequence[Group]) -> None:
        super().__init__(settings)
        self._groups = groups

    def find(self, parts: Parts) -> list[str]:
        return list(dict.fromkeys(name for g in self._groups for name in g.scheme.find(parts)))

    def source(self, parts: Parts, name: str) -> Source:
        misfits = []
        for group in self._closest_first(name):
            try:
                with parts.attempt():
                    return group.scheme.source(parts, name)
            except ValueError as error:
                misfits.append(error)
        raise misfits[0]

    def expected(self, name: str, shape: Shape) -> Coded | None:
        groups = [group for group in self._closest_first(name) if group.closeness(name)]
        return groups[0].scheme.outline(shape) if groups and self.covers(name) else None

    def _closest_first(self, name: str) -> list[Group]:
        return sorted(self._groups, key=lambda group: -group.closeness(name))
