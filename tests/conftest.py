import io
import os
import shutil
import sys
import warnings
from importlib import import_module
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["INLAID_WEIGHT_CACHE"] = "off"  # Also for the processes that tests start.
if not torch.cuda.is_available():
    # Read when Triton is imported, which any test module can cause through transformers.
    os.environ["TRITON_INTERPRET"] = "1"
WAS_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE


def _checkpoint(factory, module, maker):
    # Imported here, so that the tests of the ops run without transformers.
    write, folder = getattr(import_module(f"tests.{module}"), maker), factory.mktemp(maker)
    return SimpleNamespace(folder=folder, reference=write(folder))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return _checkpoint(tmp_path_factory, "tiny", "text_model")


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return _checkpoint(tmp_path_factory, "tiny", "smolvlm")


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return _checkpoint(tmp_path_factory, "families.siglip", "write")


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    return _checkpoint(tmp_path_factory, "families.bert", "write")


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return _checkpoint(tmp_path_factory, "families.whisper", "write")


@pytest.fixture(scope="session")
def ming(tmp_path_factory):
    """Its voices folder is also that of any server started after it."""
    ming = _checkpoint(tmp_path_factory, "families.ming", "write")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INLAID_VOICES", str(ming.folder / "voices"))
        yield ming


@pytest.fixture
def llama_copy(llama, tmp_path):
    """A folder that the test may damage."""
    return shutil.copytree(llama.folder, tmp_path / "model")


@pytest.fixture
def engine(smolvlm):
    from inlaid import Engine

    with Engine(smolvlm.folder, device="cpu") as engine:
        yield engine


@pytest.fixture
def inlaid(smolvlm, tmp_path, monkeypatch, capsysbinary):
    """Runs a command in a folder with a `photo.jpg`; gives its status, stdout and stderr."""
    from inlaid.cli import main
    from tests import tiny

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    tiny.picture(120, 80).save("photo.jpg")

    def run(command, *arguments, stdin=b"", model=smolvlm.folder):
        monkeypatch.setattr(sys, "argv", ["inlaid", command, "-m", str(model), *arguments])
        typed = io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), "utf-8", newline="\n")
        monkeypatch.setattr(sys, "stdin", typed)
        capsysbinary.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return (exit_info.value.code or 0, *map(os.fsdecode, capsysbinary.readouterr()))

    return run


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setenv("INLAID_ISA", "torch")
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only a test that is marked for it may reach the Hub, so a mock that misses fails here."""
    offline = WAS_OFFLINE or not item.get_closest_marker("real_weights")
    huggingface_hub.constants.HF_HUB_OFFLINE = offline
    os.environ["HF_HUB_OFFLINE"] = str(int(offline))
