"""The commands of the CPU path never import torch, and the others say what to install."""

import base64
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from inlaid import InlaidError
from inlaid.server.prompt_embeds import read_prompt_embeds
from tests import tiny
from tests.batch.files import COMMAND, question, rows, write
from tests.families.whisper import babble
from tests.media.makers import make_wav
from tests.server.running import CHAT, asking, data_url, part, serving

DEVICE = "--device=cpu" if torch.cuda.is_available() else "--device=auto"
EACH = """
import json, sys
from inlaid.cli.commands import run

for arguments in json.loads(sys.argv[1]):
    assert run(arguments) == 0, arguments
"""


def saved(save, matrix):
    save(file := io.BytesIO(), matrix)
    return base64.b64encode(file.getvalue()).decode()


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """To a child process torch looks installed, but importing it ends that process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("INLAID_ISA", raising=False)
    Path("torch.py").write_text("import os, traceback; traceback.print_stack(); os._exit(1)")
    Path("pictures").mkdir()
    tiny.picture(60, 40).save("pictures/a.jpg")


@pytest.fixture
def uninstalled(monkeypatch):
    monkeypatch.setattr("inlaid.ops.selection.find_spec", lambda _: None)


def test_commands(trap, smolvlm, siglip, whisper):
    Path("a.wav").write_bytes(make_wav(babble(1), 16_000))
    write(question("a", [part("image", "pictures/a.jpg")]))
    commands = [
        (smolvlm, "info"),
        (smolvlm, "ask", "What?", "pictures/a.jpg", "--max-tokens=2", "--temperature=1"),
        (smolvlm, "chat", "--max-tokens=2", '--schema={"type": "object"}'),
        (smolvlm, *COMMAND),
        (siglip, "embed", "pictures", "--text=a"),
        (siglip, "search", "a", "pictures", "--index=index"),
        (whisper, "transcribe", "a.wav"),
    ]
    lines = json.dumps([[*rest, DEVICE, "-m", str(model.folder)] for model, *rest in commands])
    ran = subprocess.run([sys.executable, "-c", EACH, lines], input=b"Hi\n", capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    assert rows()[0]["error"] is None


def test_the_server(trap, tmp_path, smolvlm):
    photo = part("image", data_url(Path("pictures/a.jpg").read_bytes()))
    width = smolvlm.reference.config.text_config.hidden_size
    embeds = {"prompt_embeds": saved(np.save, np.ones((3, width), np.float32)), "max_tokens": 2}
    with serving(tmp_path, smolvlm.folder, DEVICE) as server:
        assert server.call(CHAT, asking(photo, logprobs=True)).status == 200
        assert server.call("/v1/completions", embeds).status == 200
        assert server.call("/metrics").status == 200


@pytest.mark.parametrize("arguments", [["verify"], ["ask", "Q", "--tensor-parallel=2"]])
def test_a_command_that_needs_torch_says_so(inlaid, uninstalled, arguments):
    status, _, err = inlaid(*arguments)
    assert (status, err.count("\n"), "pip install torch" in err) == (2, 1, True)


def test_a_pickled_prompt_needs_torch(uninstalled):
    with pytest.raises(InlaidError, match=r"numpy\.save.*pip install torch"):
        read_prompt_embeds(saved(lambda file, x: torch.save(x, file), torch.ones(2, 3)))


def test_info_says_that_torch_is_missing(inlaid, uninstalled):
    assert json.loads(inlaid("info", "--json")[1])["torch"] is None
