"""Files that the released version stored still open, and their work is not done again.

That version wrote `stored/` with the tiny models and the pictures below. The batch's results are
cut within their fourth row, as by a kill. In the index's dump, variables stand for what depends on
the place and age of files; the tests fill them in by the released formulas.
"""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from string import Template

import numpy as np
import pytest

from inlaid import Engine
from tests.batch.files import COMMAND, rows

STORED = Path(__file__).with_name("stored")
COLOURS = {"red": b"\xff\0\0", "blue": b"\0\0\xff"}


def paint(name, pixel):
    Path(f"pictures/{name}.ppm").write_bytes(b"P6 8 8 255\n" + pixel * 64)


@pytest.fixture
def run(inlaid, llama, siglip):
    """Runs a command in a folder that is as the released version left it."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    Path("llama").symlink_to(llama.folder)
    Path("siglip").symlink_to(siglip.folder)
    Path("pictures").mkdir()
    for name, pixel in COLOURS.items():
        paint(name, pixel)
    return lambda *arguments, model: inlaid(*arguments, "--precision=fp32", model=model)


def restore_index():
    """Returns its vectors, by the hash of their pictures."""
    files = sorted(Path("siglip").resolve().iterdir())
    stamps = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    values = {"revision": hashlib.sha256(repr(stamps).encode()).hexdigest()}
    for name in COLOURS:
        s = (path := Path(f"pictures/{name}.ppm").absolute()).stat()
        values[f"{name}_path"] = os.fsencode(path).hex()
        values[f"{name}_stamp"] = f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}"
    with closing(sqlite3.connect("index")) as index:
        index.executescript(Template(Path("index.sql").read_text()).substitute(values))
        return dict(index.execute("SELECT content, vector FROM vectors"))


def test_an_index_is_searched_and_added_to(run, monkeypatch):
    vectors = restore_index()
    paint("green", b"\0\xff\0")
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda f, kind: hashed.append(f.name) or file_digest(f, kind)
    )
    status, out, err = run("search", "red", "pictures", "--index=index", "--json", model="siglip")
    assert (status, err) == (0, "[3 files, 1 newly embedded]\n")
    assert {Path(name).stem for name in hashed} == {"green"}
    with closing(sqlite3.connect("index")) as index:
        assert index.execute("PRAGMA user_version").fetchone() == (2,)
        assert vectors.items() < dict(index.execute("SELECT content, vector FROM vectors")).items()

    scores = {Path(row["path"]).stem: row["score"] for row in map(json.loads, out.splitlines())}
    with Engine("siglip", precision="fp32") as engine:
        (query,) = engine.embed(["red"], role="query")
    for name in COLOURS:
        content = hashlib.sha256(Path(f"pictures/{name}.ppm").read_bytes()).digest()
        assert scores[name] == pytest.approx(np.frombuffer(vectors[content], "<f4") @ query, 1e-5)


def test_vectors_and_their_rows_are_known_as_ours_and_keep_their_form(run):
    before = json.loads(Path("vectors.rows.json").read_text())
    texts = "--text", "a red square", "--text", "one more"
    assert run("embed", "pictures", *texts, model="siglip")[0] == 0
    before["rows"].append({"text": "one more"})
    assert json.loads(Path("vectors.rows.json").read_text()) == before
    old, new = np.load(STORED / "vectors.npy"), np.load("vectors.npy")
    assert (new.dtype, new[:-1].shape) == (old.dtype, old.shape)


def test_a_half_done_batch_goes_on(run):
    whole_rows = Path("out.jsonl").read_bytes().rpartition(b"\n")[0]
    status, _, err = run(*COMMAND, model="llama")
    assert (status, err.splitlines()[-1]) == (
        0,
        "[5 results in out.jsonl, 3 from before, 1 failed]",
    )
    assert Path("out.jsonl").read_bytes().startswith(whole_rows)  # With their random ids.
    assert [row["custom_id"] for row in rows()] == ["a", None, "c", "d", "e"]
