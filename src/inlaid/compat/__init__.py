"""Keeps programs working that use the names of earlier releases, which `names.py` lists.

An import hook adds the old names as each module is imported, so no other code knows of them.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from inlaid.compat.names import MODULES, NAMES

PREFIX = "inlaid."


class _Forwarded:
    """An old attribute of a class. It reads and writes the attribute that took its place."""

    def __init__(self, target: str) -> None:
        self._target = target

    def __get__(self, instance: object, owner: type) -> Any:
        if ":" in self._target:
            return resolve_name(PREFIX + self._target).__get__(instance, owner)
        if instance is None and "." in self._target:  # The path begins at an instance's attribute.
            return self
        return attrgetter(self._target)(owner if instance is None else instance)

    def __set__(self, instance: object, value: object) -> None:
        if ":" not in self._target:
            setattr(instance, self._target, value)
        else:
            resolve_name(PREFIX + self._target).__set__(instance, value)


def _add_old_names(module: ModuleType, names: dict[str, str]) -> None:
    for old, new in names.items():
        owner, _, attribute = old.rpartition(".")
        if owner:
            setattr(getattr(module, owner), attribute, _Forwarded(new))

    own = vars(module).get("__getattr__")

    def find(name: str) -> Any:
        if name not in names and own:
            return own(name)
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        new = names[name]
        return resolve_name(PREFIX + new) if ":" in new else getattr(module, new)

    vars(module)["__getattr__"] = find


class _Finder:
    """Finds the modules that have moved or have old names. It also loads those that have moved."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(PREFIX):
            return None
        if (own := name.removeprefix(PREFIX)) in MODULES:
            return ModuleSpec(name, self, is_package=not MODULES[own])  # type: ignore[arg-type]
        if own not in NAMES:
            return None
        others = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        spec: Any = next(filter(None, others))
        execute = spec.loader.exec_module

        def execute_and_alias(module: ModuleType) -> None:
            execute(module)
            _add_old_names(module, NAMES[own])

        spec.loader.exec_module = execute_and_alias
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MODULES[module.__name__.removeprefix(PREFIX)]:
            sys.modules[module.__name__] = import_module(PREFIX + new)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
