"""`inlaid search --places`, and the upkeep of the index."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inlaid import Video
from inlaid.errors import InlaidError
from inlaid.media import open_video
from inlaid.media.video.shots import shots
from inlaid.search.places import extraction
from inlaid.search.places.fusion import UNRELATED
from inlaid.search.places.passages import passages
from inlaid.search.places.store import PlaceStore
from tests import tiny
from tests.documents import pages
from tests.documents.conftest import dictate  # noqa: F401
from tests.families.whisper import babble
from tests.media.makers import make_wav, video_bytes

NOTES = (
    "# Boiler\n\nIt was serviced in May.\n\nInvoice INV-20931 is still unpaid.\n\n"
    "Zoë left the keys next door.\n\n会议在东京举行。\n"
)
FILLER = "This page says enough to count as having a text layer of its own"
FRAMES = [
    tiny.picture(64, 48, seed) for seed, count in enumerate((300, 3, 300)) for _ in range(count)
]


@pytest.fixture
def search(inlaid, siglip, text_encoder, whisper, smolvlm, monkeypatch):
    # The tiny SigLIP reads 24 characters.
    monkeypatch.setattr("inlaid.search.places.models.UNRELATED", [q[:20] for q in UNRELATED])
    Path("in").mkdir()
    Path("in/notes.md").write_text(NOTES, "utf-8")
    models = {"text": text_encoder, "speech": whisper, "read": smolvlm}
    flags = [f"--{name}-model={model.folder}" for name, model in models.items()]

    def run(query, *more):
        given = query, "in", "--places", "--index=index", "--json", *flags, *more
        status, out, err = inlaid("search", *given, model=siglip.folder)
        assert status == 0, err
        return list(map(json.loads, out.splitlines())), err

    run.plain = lambda *given: inlaid(
        "search", *given, "--index=index", *flags, model=siglip.folder
    )
    return run


def count(table):
    with closing(sqlite3.connect("index")) as index:
        return index.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_a_shot_of_a_tenth_of_a_second_is_found():
    with open_video(Video(video_bytes(FRAMES, 30))) as clip:
        assert shots(clip, range(603)) == [range(300), range(300, 303), range(303, 603)]


@given(st.text("ab .#\n。", max_size=300), st.integers(3, 60))
def test_passages_lose_no_word_and_know_their_line(text, most):
    found = list(passages(text, lambda own: len(own) <= most))
    assert [c for _, own in found for c in own if c.isalnum()] == [c for c in text if c.isalnum()]
    for line, own in found:
        assert len(own) <= most
        assert own.split("\n")[0] in text.split("\n")[line - 1]


def test_every_kind_of_file_has_its_places(search, dictate):  # noqa: F811
    dictate(lambda *_: "Scanned walrus")
    Path("in/clip.mp4").write_bytes(video_bytes(FRAMES, 30))
    Path("in/talk.wav").write_bytes(make_wav(babble(3), 16_000))
    Path("in/two.pdf").write_bytes(pages.lines(FILLER, f"{FILLER} zebra"))
    Path("in/scan.pdf").write_bytes(pages.as_pdf(pages.picture_of(pages.lines("Scanned walrus"))))
    Path("in/data.bin").write_bytes(bytes(99))
    tiny.picture(50, 40).save("in/photo.png")

    found, err = search("zebras", "--min-score=0")
    assert "To index: 1 video (0:20), 1 recording (0:03), 2 documents (3 pages), 1 text" in err
    assert "skipped in/data.bin" in err.replace("\\", "/")
    assert {(Path(m["path"]).name, m["how"]) for m in found} == {
        *(("clip.mp4", "seen"), ("photo.png", "seen"), ("talk.wav", "said")),
        *((name, "written") for name in ("two.pdf", "scan.pdf", "notes.md")),
    }
    assert [(m["place"], m["words"]) for m in found if m["words"]] == [("p. 2", ["zebra"])]
    assert [m["text"] for m in found if "scan" in m["path"]] == ["Scanned walrus"]
    again, err = search("zebras", "--min-score=0")
    assert (again, err.count("To index")) == (found, 0)

    found, err = search("zebras, in a query that is too long to see")
    assert "seen" not in {m["how"] for m in found}
    assert "what is seen in videos are left out" in err

    FRAMES[301].save("query.png")
    best, *_ = search("query.png")[0]
    assert (best["place"], round(best["end"], 1)) == ("0:10", 10.1)
    assert search.plain("a cat", "in")[2].endswith("[2 files, 1 newly embedded]\n")


@pytest.mark.parametrize(
    ("query", "line", "words"),
    [
        ("inv-20931", 5, ["INV-20931"]),
        ('zoe "', 7, ["Zoë"]),
        ("东京", 9, ["东京"]),
        ("NOT boiler*", 1, ["Boiler"]),
    ],
)
def test_exact_words_count_and_are_never_operators(search, query, line, words):
    found, _ = search(query)
    assert [(m["line"], m["words"]) for m in found if m["words"]] == [(line, words)]
    assert query.startswith("NOT") or found[0]["words"]
    assert search.plain(query, "in", "--places")[1].count(f"notes.md\tline {line}\n") == 1


def test_a_stopped_indexing_goes_on(search, monkeypatch):
    monkeypatch.setattr(extraction, "PASSAGES_AT_ONCE", 1)
    add, added = PlaceStore.add, []

    def add_some(self, content, cursors, *rest):
        added.append(cursors[0])
        if len(added) == 3:
            raise InlaidError("the disk is full")
        return add(self, content, cursors, *rest)

    monkeypatch.setattr(PlaceStore, "add", add_some)
    assert search.plain("keys", "in", "--places")[0] == 2
    assert sorted(m["line"] for m in search("keys")[0]) == [1, 5, 7, 9]
    assert added == [0, 1, 2, 2, 3, 4]


def test_damaged_vectors_are_made_again(search):
    before, _ = search("keys")
    with closing(sqlite3.connect("index")) as index, index:
        index.execute("UPDATE blocks SET vectors = 'x'")
    after, err = search("keys")
    assert (after, count("places")) == (before, 4)
    assert "damaged" in err


def test_pruning_forgets_only_what_is_gone(search):
    Path("in/secret.txt").write_text("The password is swordfish.")
    for seed in range(2):
        tiny.picture(50, 40, seed).save(f"in/{seed}.png")
    search("keys")
    Path("in/secret.txt").unlink()
    Path("in/0.png").unlink()
    assert search.plain("--prune")[2].startswith("[2 deleted files pruned")
    assert (count("files"), count("places"), count("vectors")) == (2, 4, 1)
    assert b"swordfish" not in Path("index").read_bytes()
    assert "0 files newly indexed" in search("keys")[1]


def test_near_duplicates_and_a_mistyped_path(search):
    picture = tiny.picture(50, 40)
    picture.save("in/a.png")
    picture.save("in/copy.jpg", quality=95)
    tiny.picture(50, 40, 1).point(np.arange(768)[::-1] % 256).save("in/other.png")
    scores = [float(row.split("\t")[0]) for row in search.plain("in/a.png", "in")[1].splitlines()]
    least = (scores[1] + scores[2]) / 2
    _, out, err = search.plain("in/a.png", "in", f"--min-score={least}")
    assert [Path(row.split("\t")[1]).name for row in out.splitlines()] == ["a.png", "copy.jpg"]
    assert "no such file" not in err
    assert (
        "in/b.png: no such file, so it is searched for as text" in search.plain("in/b.png", "in")[2]
    )
