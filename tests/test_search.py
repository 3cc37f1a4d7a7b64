"""`inlaid embed` and `inlaid search`."""

import itertools
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from inlaid import Engine, Image
from inlaid.search import VectorStore
from tests import tiny
from tests.server.running import until

NAMES = ["a.png", "b.jpg", "deep/c\td.png", os.fsdecode(b"deep/\xe9t\xe9.png")]
PATHS = [f"photos/{name}" for name in NAMES]
STORE = Path("cache/inlaid/vectors.sqlite")


@pytest.fixture
def run(inlaid, siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("photos/deep").mkdir(parents=True)
    for seed, path in enumerate(PATHS):
        tiny.picture(50, 40, seed).save(path)
    return partial(inlaid, model=siglip.folder)


def searched(run, *arguments):
    status, out, err = run("search", *arguments, "photos", "--json")
    assert status == 0, err
    return {entry["path"]: entry["score"] for entry in map(json.loads, out.splitlines())}, err


def test_embed_saves_rows_and_says_what_they_are(run, siglip):
    Path("photos/notes.txt").write_text("not a picture")
    status, out, err = run("embed", "photos", "--text", "hi", "--text", "x" * 99, "--out=o/v.npy")
    with Engine(siglip.folder) as engine:
        np.testing.assert_array_equal(np.load("o/v.npy"), engine.embed([*map(Image, PATHS), "hi"]))
    listing = json.loads(Path("o/v.rows.json").read_text())
    assert listing["rows"] == [*({"path": path} for path in PATHS), {"text": "hi"}]
    assert (status, out.splitlines()[2]) == (0, "2\tphotos/deep/c\\td.png")
    assert "skipped photos/notes.txt: is a text file, not an image, audio or video\n" in err
    assert "skipped 'xxx" in err


def test_scores_are_cosines_best_first(run, siglip):
    found, _ = searched(run, "the cat")
    with Engine(siglip.folder) as engine:
        query, *vectors = engine.embed(["the cat", *map(Image, PATHS)])
    assert found == pytest.approx(dict(zip(PATHS, vectors @ query, strict=True)), abs=1e-6)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert run("search", PATHS[1], "photos", "--top=1")[1] == f"1.0000\t{PATHS[1]}\n"


def test_only_what_changed_is_embedded(run, siglip, tmp_path):
    first, err = searched(run, "cat")
    assert "4 files, 4 newly" in err
    assert searched(run, "cat") == (first, "[4 files, 0 newly embedded]\n")

    Path(PATHS[1]).rename("photos/moved.jpg")
    shutil.copy("photos/moved.jpg", "photos/copy.jpg")
    before = Path(PATHS[0]).stat()
    tiny.picture(50, 40, 9).save(PATHS[0])
    os.utime(PATHS[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    later, err = searched(run, "cat")
    assert "5 files, 1 newly" in err
    assert later["photos/copy.jpg"] == later["photos/moved.jpg"] == first[PATHS[1]]
    assert later[PATHS[0]] != first[PATHS[0]]

    other = shutil.copytree(siglip.folder, tmp_path / "other")
    for change in ["--dimensions=9"], ["--precision=bf16"], ["-m", str(other)]:
        assert "4 newly" in searched(run, "cat", *change)[1]


def test_unreadable_files_are_reported_and_skipped(run):
    Path("photos/cut.png").write_bytes(Path(PATHS[0]).read_bytes()[:200])
    Path("photos/empty.jpg").touch()
    Path("photos/gone.jpg").symlink_to("nowhere")
    Path("photos/loop").symlink_to(".")
    os.mkfifo("photos/pipe")
    shutil.copy(PATHS[0], "photos/.hidden.png")
    found, err = searched(run, "cat")
    assert set(found) == set(PATHS)
    for name in ("cut.png", "empty.jpg", "gone.jpg", "pipe"):
        assert f"skipped photos/{name}: " in err


def test_a_skipped_text_or_pdf_points_to_places(run):
    Path("photos/a; b.txt").write_text("A cat")
    tiny.picture(20, 20).save("photos/c.pdf")
    _, err = searched(run, "cat")
    assert err.count("not an image, audio or video; --places searches PDFs, and texts") == 2


def test_a_kill_loses_nothing(run, siglip):
    def stored():
        with suppress(sqlite3.Error), closing(sqlite3.connect(STORE)) as database:
            return database.execute("SELECT count(*) FROM vectors").fetchone()[0]

    for seed in range(300):
        tiny.picture(50, 40, 10 + seed).save(f"photos/{seed}.bmp")
    command = [sys.executable, "-m", "inlaid", "search", "cat", "photos", "-m", siglip.folder]
    with subprocess.Popen(command) as process:
        until(lambda: Path(f"{STORE}-wal").exists() and stored())
        process.kill()
    assert process.returncode == -signal.SIGKILL
    kept = stored()
    assert f"304 files, {304 - kept} newly" in searched(run, "cat")[1]


def test_format_1_opens(run):
    """Rebuilds the store from its rows, by the first format's own definition."""
    first, _ = searched(run, "cat")
    with closing(sqlite3.connect(STORE)) as new, closing(sqlite3.connect("old.db")) as old, old:
        old.executescript(
            "CREATE TABLE vectors (model, content, vector, PRIMARY KEY (model, content));"
            "CREATE TABLE files (path PRIMARY KEY, stamp, content); PRAGMA user_version = 1;"
        )
        rows = new.execute("SELECT model, content, vector FROM vectors")
        old.executemany("INSERT INTO vectors VALUES (?, ?, ?)", rows)
        (key,) = old.execute("SELECT DISTINCT model FROM vectors").fetchone()
    assert searched(run, "cat", "--index=old.db") == (first, "[4 files, 0 newly embedded]\n")
    assert json.loads(key)[2:] == [
        dict.fromkeys(["dimensions", "task"]),
        dict.fromkeys(["detail", "fps", "max_frames", "max_pixels"]),
    ]


@pytest.mark.parametrize(
    "damage",
    [
        "substr(vector, 1, 8)",
        "substr(vector, 1, 7)",
        "zeroblob(length(vector))",
        "CAST(x'0000c07f' || substr(vector, 5) AS BLOB)",
        "CAST(vector AS TEXT)",
        "7",
    ],
    ids=["short", "ragged", "zero", "nan", "text", "number"],
)
def test_a_damaged_vector_is_reported_and_made_again(run, damage):
    first, _ = searched(run, "cat")
    with closing(sqlite3.connect(STORE)) as database, database:
        database.execute(f"UPDATE vectors SET vector = {damage} WHERE rowid = 1")
    again, err = searched(run, "cat")
    warning, summary = err.splitlines()
    assert (again, summary) == (first, "[4 files, 1 newly embedded]")
    assert f"{STORE}: holds a damaged vector for {PATHS[0]}" in warning


def test_an_index_in_the_folder_is_not_searched(run):
    assert searched(run, "cat", "--index=photos/index.db")[1] == "[4 files, 4 newly embedded]\n"


def test_eight_searches_create_and_fill_one_index(tmp_path):
    together = threading.Barrier(8, timeout=60)

    def fill(location, number):
        together.wait()
        with closing(VectorStore(location, "model")) as store:
            store.put(bytes([number]), np.float32([number]))

    for attempt in range(3):
        location = tmp_path / f"{attempt}/index.db"
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(partial(fill, location), range(8)))
        with closing(VectorStore(location, "model")) as store:
            assert [store.get(bytes([number]))[0] for number in range(8)] == list(range(8))


@pytest.mark.parametrize("statement", [1, 2])
def test_another_search_may_create_the_index_between_two_statements(
    tmp_path, monkeypatch, statement
):
    location, statements = tmp_path / "index.db", itertools.count()

    class Overtaken(sqlite3.Connection):
        def execute(self, *arguments):
            if next(statements) == statement:
                with closing(VectorStore(location, "model")) as other:
                    other.put(b"content", np.float32([1]))
            return super().execute(*arguments)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Overtaken))
    with closing(VectorStore(location, "model")) as store:
        assert store.get(b"content").tolist() == [1]


def test_a_new_index_waits_for_another_that_is_being_created(tmp_path):
    location = tmp_path / "index.db"
    with closing(sqlite3.connect(location, isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        release = threading.Timer(0.2, other.execute, ["ROLLBACK"])
        release.start()
        try:
            with closing(VectorStore(location, "model")) as store:
                assert store.get(b"content") is None
        finally:
            release.join()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["search", "photos", "a cat"], "is not a folder"),
        (["search", " ", "photos"], "query is empty"),
        (["search", "cat", "photos", "--index=photo.jpg"], "cannot keep vectors"),
        (["search", "cat", "photos", "--index=later.db"], "from a later Inlaid"),
        (["search", "cat", "photos", "--index=other.db"], "another program's"),
        (["search", "cat", "photos", "--index=other1.db"], "another program's"),
        (["search", "cat", "photos", "--index=one.txt"], "not a database"),
        (["embed"], "nothing to embed"),
        (["embed", "missing.jpg"], "missing.jpg"),
        (["embed", "photo.jpg", "--out=photos"], "is a folder"),
        (["embed", "photo.jpg", "--out=photo.jpg/v.npy"], "cannot be written"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(run, arguments, cause):
    Path("one.txt").write_text("1")
    scripts = {
        "later": "PRAGMA user_version = 99",
        "other": "CREATE TABLE t (a)",
        "other1": "CREATE TABLE files (path, stamp, content); PRAGMA user_version = 1",
    }
    for name, script in scripts.items():
        with closing(sqlite3.connect(f"{name}.db")) as database:
            database.executescript(script)
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    status, out, err = run(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


@pytest.mark.parametrize("wanted", [3, 450])
def test_few_vectors_are_looked_up_and_many_are_scanned_alike(tmp_path, wanted):
    with closing(VectorStore(tmp_path / "index", "ours")) as store:
        contents = [number.to_bytes(32) for number in range(500)]
        for number, content in enumerate(contents):
            store.put(content, np.float32([number]))
            store.of("theirs").put(content, np.float32([-1]))
        asked = {*contents[-wanted:], b"unknown"}
        found = [row[1:] for rows in store.get_many(asked) for row in rows]
    assert sorted(found) == [
        (c, np.float32(int.from_bytes(c)).tobytes()) for c in contents[-wanted:]
    ]
