"""Without -m, the lines name their models."""

import shutil
import sys
import warnings
from pathlib import Path

import pytest

from inlaid.cli import main
from inlaid.cli.serve import DEFAULTS
from inlaid.models.defaults import CHAT_MODEL
from tests.batch.files import COMMAND, COMPLETIONS, EMBEDDINGS, line, question, rows, write


@pytest.fixture
def job(tmp_path, monkeypatch, capsys, llama, smolvlm, siglip):
    """Gives the status and stderr. The folder has the models `llama`, `default` and `siglip`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    for name, model in ("llama", llama), ("default", smolvlm), ("siglip", siglip):
        Path(name).symlink_to(model.folder)
    for ability, name in DEFAULTS.items():
        monkeypatch.setitem(DEFAULTS, ability, "default" if name == CHAT_MODEL else "siglip")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["inlaid", *COMMAND, *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, capsys.readouterr().err

    return run


def answered_by():
    return [None if row["error"] else row["response"]["body"]["model"] for row in rows()]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("./lama", "cannot get model './lama'"),
        ("weightless", "has no model.safetensors"),
        ("siglip", "cannot chat"),
        (7, "model must be a string"),
        ("~no such user/model", "cannot get model"),
    ],
)
def test_a_bad_model_on_the_first_line_fails_alone(job, model, cause):
    shutil.copytree("llama", "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    write(question("bad", model=model), question("named", model="llama"), question("unnamed"))
    status, err = job()
    assert (status, answered_by()) == (0, [None, "llama", "llama"])
    assert rows()[0]["custom_id"] == "bad"
    assert cause in rows()[0]["error"]["message"]
    assert "1 failed, such as line 1: " in err


def test_each_line_gets_the_model_that_it_names(job):
    write(
        line(1, EMBEDDINGS, input="a"),
        question(2, model="llama"),
        question(3, model="./default"),
        line(4, COMPLETIONS, prompt="a", max_tokens=1),
    )
    assert (job()[0], answered_by()) == (0, ["siglip", "llama", "./default", "llama"])


def test_a_model_that_did_not_load_is_tried_again(job):
    write(question("a", model="./later"), question("b", model="llama"))
    job()
    before = Path("out.jsonl").read_bytes()
    assert (job()[0], Path("out.jsonl").read_bytes()) == (0, before)
    Path("later").symlink_to("llama")
    assert job() == (0, "[2 results in out.jsonl, 1 from before, 0 failed]\n")
    assert answered_by() == ["./later", "llama"]


def test_a_job_stops_if_no_model_loads(job):
    write(question("a", model="llama"), question("b"))
    status, err = job("--precision=int3")
    assert (status, err.count("\n"), "precision must be" in err, rows()) == (2, 1, True, [])
