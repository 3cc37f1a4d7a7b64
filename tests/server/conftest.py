import shutil

import openai
import pytest

from tests import tiny
from tests.server.running import serving


@pytest.fixture(scope="session")
def endless(tmp_path_factory, llama):
    """A text model whose answers, with `ignore_eos`, outlast any test."""
    folder = shutil.copytree(llama.folder, tmp_path_factory.mktemp("endless") / "model")
    tiny.write_json(folder / "config.json", max_position_embeddings=200_000)
    return folder


@pytest.fixture(scope="session")
def server(tmp_path_factory, smolvlm, endless, siglip, whisper, ming):
    """With default settings. The tiny SmolVLM comes first."""
    models = smolvlm.folder, endless, siglip.folder, whisper.folder, ming.folder
    with serving(tmp_path_factory.mktemp("server"), *models, "--device=cpu") as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def model(smolvlm):
    return str(smolvlm.folder)
