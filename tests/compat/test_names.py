"""Each line of released_names.txt is a released module, with its functions, classes and methods."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()


def has(module, name):
    owner, _, attribute = name.partition(".")
    if not hasattr(module, owner):
        return False
    return not attribute or hasattr(getattr(module, owner), attribute)


def test_every_released_name_is_still_there():
    lost = []
    for module, *names in map(str.split, LINES):
        if module.startswith("inlaid.ops.gpu") and not find_spec("triton"):
            continue
        lost += [f"{module}:{name}" for name in names if not has(import_module(module), name)]
    assert not lost, " ".join(lost)


def test_an_old_name_is_the_same_object():
    from inlaid.runtime.blueprint import Blueprint

    from inlaid.config import EngineConfig

    assert Blueprint is EngineConfig
    assert "class EngineConfig" in inspect.getsource(Blueprint)


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError):
        from inlaid.ops import Nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import_module("inlaid.runtime.nothing")
