"""What was left out of an input reaches stderr, from every command."""

import json
from dataclasses import replace

import numpy as np
import pytest

from inlaid import Transcript
from inlaid.cli.flags import MediaFlags
from inlaid.tasks.chat import prepare_chat
from tests.batch.files import COMMAND, question, rows, write
from tests.media.makers import make_wav

LOSS = "scan.tif: only its first page is read"
TOLD = f"inlaid: warning: {LOSS}\n"


@pytest.fixture
def lossy(monkeypatch):
    """A conversation that names the scan has a warning, at every turn."""

    def warning(service, conversation, *rest, **options):
        job = prepare_chat(service, conversation, *rest, **options)
        return replace(job, warnings=(LOSS,)) if "scan.tif" in str(conversation) else job

    for caller in "inlaid.engine", "inlaid.server.jobs":
        monkeypatch.setattr(f"{caller}.prepare_chat", warning)


def test_ask(inlaid, lossy):
    _, out, err = inlaid("ask", "Read scan.tif", "--max-tokens=1", "--json")
    assert (json.loads(out)["warnings"], err.count(TOLD)) == ([LOSS], 1)


def test_chat_says_each_once_in_a_conversation(inlaid, lossy):
    lines = b"Read scan.tif\nAnd?\nGo on\n/clear\nRead scan.tif\n"
    assert inlaid("chat", "--max-tokens=1", stdin=lines)[2].count(TOLD) == 2


def test_batch_counts_them_also_when_resumed(inlaid, lossy):
    write(question("a"), question("b", "Read scan.tif"))
    for _ in range(2):
        err = inlaid(*COMMAND)[2]
        assert err.startswith(f"inlaid: warning: 1 with warnings, such as line 2: {LOSS}\n")
    assert rows()[1]["response"]["body"]["warnings"] == [LOSS]


def test_transcribe_names_the_file_and_passes_the_track(inlaid, whisper, monkeypatch):
    def hear(_, audio, __):
        lines = [f"heard track {audio.track}", f"{audio.source}: ends early"]
        return Transcript(text="", language=None, segments=[], duration=1, warnings=lines)

    monkeypatch.setattr("inlaid.tasks.transcribe.transcribe", hear)
    _, out, err = inlaid("transcribe", "a.mkv", "--track=2", "--json", model=whisper.folder)
    assert json.loads(out)["warnings"] == ["heard track 2", "a.mkv: ends early"]
    assert err == "inlaid: warning: a.mkv: heard track 2\ninlaid: warning: a.mkv: ends early\n"


def test_the_track_flag_reaches_sound(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(make_wav(np.zeros(800, np.int16), 8000))
    assert MediaFlags(track=2).open(str(path)).track == 2
