"""Commands lose no file that a user made."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from inlaid import Segment, Transcript
from tests.media.makers import make_wav

SRT = "1\n00:00:00,000 --> 00:00:01,000\nHello\n\n"
TO_SUBS = "--format=srt", "--out-dir=subs"


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def embed(inlaid, siglip):
    return partial(inlaid, "embed", model=siglip.folder)


@pytest.fixture
def transcribe(inlaid, whisper, monkeypatch):
    """Hears "Hello" in `a.wav` and `b.wav`."""
    scores = {"token_ids": [], "logprob": 0, "no_speech": 0, "temperature": 0}
    segments = [Segment(start=0, end=1, text="Hello", **scores)]
    heard = Transcript(text="Hello", language="en", segments=segments, duration=1)
    monkeypatch.setattr("inlaid.tasks.transcribe.transcribe", lambda *_: heard)
    for name in ("a.wav", "b.wav"):
        Path(name).write_bytes(make_wav(np.zeros(800, np.int16), 8000))
    Path("subs").mkdir()
    return partial(inlaid, "transcribe", model=whisper.folder)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out other.jpg", "other.jpg: exists and is not a file of vectors"),
        ("--out photo.jpg", "not a file of vectors"),
        ("--out link.npy", "not a file of vectors"),
        ("--out labels.npy", "not a file of vectors"),
        ("--save-token-npy other.jpg", "not a file of vectors"),
        ("--out table.npy", "table.rows.json: exists and is not a list of rows"),
        ("--out v.npy --save-token-npy ./v.npy", "named for two outputs"),
    ],
)
def test_embed_replaces_only_what_it_makes(embed, flags, cause):
    shutil.copy("photo.jpg", "other.jpg")
    Path("link.npy").symlink_to("other.jpg")
    np.save("labels.npy", np.array(["cat", "dog"]))
    Path("table.rows.json").write_text('{"rows": [1, 2]}')
    before = snapshot()
    status, out, err = embed("photo.jpg", *flags.split())
    assert (status, out, err.count("\n"), snapshot()) == (2, "", 1, before)
    assert cause in err


def test_embed_runs_again_over_its_own_output(embed):
    Path("vectors.npy").touch(0o600)  # As from mktemp.
    assert embed(".")[0] == 0
    assert embed(".", "--text=hi")[0] == 0
    assert len(np.load("vectors.npy")) == 2
    assert len(json.loads(Path("vectors.rows.json").read_text())["rows"]) == 2
    assert set(map(str, snapshot())) == {"photo.jpg", "vectors.npy", "vectors.rows.json"}
    assert Path("vectors.npy").stat().st_mode & 0o777 == 0o600


def test_embed_keeps_the_old_pair_unless_it_can_write_both(embed):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    embed("photo.jpg")
    Path("vectors.rows.json").unlink()
    Path("vectors.rows.json").symlink_to("/dev/full")
    before = snapshot()
    status, _, err = embed("--text=hi")
    assert (status, snapshot()) == (2, before)
    assert err == "inlaid: vectors.rows.json: cannot be written (No space left on device)\n"


def test_mended_subtitles_are_kept_and_so_is_each_backup(transcribe):
    for text, backup in ("mended", "a.srt.bak"), ("mended again", "a.srt.2.bak"):
        Path("subs/a.srt").write_text(text)
        status, _, err = transcribe("a.wav", *TO_SUBS)
        assert (status, err.count("\n"), f"kept as subs/{backup}" in err) == (0, 1, True)
    saved = {path.name: path.read_text() for path in Path("subs").iterdir()}
    assert saved == {"a.srt": SRT, "a.srt.bak": "mended", "a.srt.2.bak": "mended again"}


def test_the_same_transcript_is_left_alone(transcribe):
    Path("subs/a.srt").write_text(SRT)
    os.utime("subs/a.srt", (1, 1))
    before = snapshot()
    assert transcribe("a.wav", *TO_SUBS) == (0, "", "")
    assert (snapshot(), Path("subs/a.srt").stat().st_mtime) == (before, 1)


def test_a_link_is_followed_and_its_file_kept(transcribe):
    Path("mine.srt").write_text("mended")
    Path("subs/a.srt").symlink_to("../mine.srt")
    assert transcribe("a.wav", *TO_SUBS)[0] == 0
    assert (Path("subs/a.srt").is_symlink(), Path("mine.srt").read_text()) == (True, SRT)
    assert Path("subs/a.srt.bak").read_text() == "mended"


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_transcript_does_not_replace_a_recording(transcribe, link):
    link(Path("subs/a.srt"), Path("b.wav").absolute())
    before = snapshot()
    status, _, err = transcribe("a.wav", "b.wav", *TO_SUBS)
    assert (status, "subs/a.srt: is also an input" in err, snapshot()) == (2, True, before)


def test_skip_existing(transcribe):
    Path("subs/a.srt").write_text("mended")
    status, _, err = transcribe("a.wav", "b.wav", *TO_SUBS, "--skip-existing")
    assert (status, err) == (0, "inlaid: skipped subs/a.srt: is already there\n")
    assert [path.read_text() for path in sorted(Path("subs").iterdir())] == ["mended", SRT]
    assert transcribe("a.wav", *TO_SUBS, "--skip-existing", "--precision=int3")[0] == 0  # No load.
    assert "name that folder" in transcribe("a.wav", "--skip-existing")[2]
