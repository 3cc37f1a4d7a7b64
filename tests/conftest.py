import shutil
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _checkpoint(factory, maker):
    from tests import tiny  # Here, so that the tests of the ops run without transformers.

    folder = factory.mktemp(maker)
    return SimpleNamespace(folder=folder, reference=getattr(tiny, maker)(folder))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return _checkpoint(tmp_path_factory, "text_model")


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return _checkpoint(tmp_path_factory, "smolvlm")


@pytest.fixture
def llama_copy(llama, tmp_path):
    """A folder that the test may damage."""
    return shutil.copytree(llama.folder, tmp_path / "model")


@pytest.fixture
def engine(smolvlm):
    from inlaid import Engine

    with Engine(smolvlm.folder, device="cpu") as engine:
        yield engine


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setenv("INLAID_ISA", "torch")
    return request.param
