import shutil
from collections import Counter

import numpy as np
import pytest

from inlaid import Engine
from inlaid.tasks.generation import Request
from tests import tiny

TAGS = ["<doctag>", "</doctag>", "<text>", "</text>", "<otsl>", "</otsl>", "<fcel>", "<nl>"]


@pytest.fixture(scope="session")
def docling(tmp_path_factory, smolvlm):
    """The tiny SmolVLM, with some DocTags as special tokens."""
    folder = shutil.copytree(smolvlm.folder, tmp_path_factory.mktemp("docling") / "model")
    tiny.tokenizer(tiny.SPECIAL + TAGS, tiny.PARTS_TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def reader(docling):
    with Engine(docling, device="cpu") as engine:
        yield engine


@pytest.fixture
def dictate(monkeypatch):
    """Makes every model say `script(prompt, draft, times)`, where `times` counts the earlier
    requests with that draft. It is sure of its words, unless the script adds a log-probability."""

    def install(script):
        begin, draw, step, asked = Request.__init__, Request.draw, Request.step, Counter()

        def begin_script(self, job, choice=0):
            begin(self, job, choice)
            draft = job.sampling.prediction.strip()
            said = script(job.tokenizer.decode(job.prompt.token_ids), draft, asked[draft])
            asked[draft] += 1
            text, self.logprob = (said, 0.0) if isinstance(said, str) else said
            self.wishes = [*job.tokenizer.encode(text), tiny.END]

        def draw_wish(self):
            allowed = np.arange(tiny.VOCAB) == self.wishes[self.sequence.generated]
            return draw(self)._replace(allowed=np.packbits(allowed, bitorder="little"))

        def step_surely(self, output):
            logprobs = output.logprobs and {output.token: self.logprob}
            return step(self, output._replace(logprobs=logprobs))

        monkeypatch.setattr(Request, "__init__", begin_script)
        monkeypatch.setattr(Request, "draw", draw_wish)
        monkeypatch.setattr(Request, "step", step_surely)
        return asked

    return install
