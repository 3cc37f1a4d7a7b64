import sys
from types import SimpleNamespace

import pytest

from tests.npu import packages, stand_in


@pytest.fixture(autouse=True)
def axengine(monkeypatch):
    """Every test, however it ends, also checks that no handle or buffer is left."""
    monkeypatch.setitem(sys.modules, "axengine", stand_in)
    stand_in.loaded.clear()
    stand_in.buffers.clear()
    stand_in.runs.clear()
    yield stand_in
    assert not stand_in.loaded
    assert not stand_in.buffers


def _original(factory, kind):
    folder = factory.mktemp(kind)
    return SimpleNamespace(folder=folder, model=packages.original(folder, kind))


@pytest.fixture(scope="session")
def nano(tmp_path_factory):
    return _original(tmp_path_factory, "eurobert")


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return _original(tmp_path_factory, "qwen3")


@pytest.fixture(params=["nano", "small"])
def original(request):
    return request.getfixturevalue(request.param)
