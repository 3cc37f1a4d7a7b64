"""`ask` with text, stdin, fields, schemas and `--each`."""

import csv
import io
import json
import os
import sys
from pathlib import Path

import pytest

from inlaid.cli.ask import _note_unread_stdin
from tests.batch import files
from tests.documents import pages

FIELDS = "--fields", "shop,date:date,total:number"
# What the model says of each file, which holds only its key.
SAID = {
    "A": ("=Café, Ltd", "15.06.2024", "-12,50 €"),
    "B": ("not shown.", "03/04/2024", "$7"),
    "C": ("Deli", "6805-10-20", "1.00"),
}
EACH = "ask", "Read.", "--each", "in", *FIELDS, "--out"


def receipts(prompt, *_):
    said = next(values for key, values in SAID.items() if f"[{key}]" in prompt)
    return said[next(i for i, name in enumerate(("shop", "date", "total")) if name in prompt)]


def rows_of(path):
    return list(csv.reader(io.StringIO(Path(path).read_bytes().decode("utf-8-sig"), newline="")))


@pytest.fixture
def folder(inlaid, dictate):
    Path("in/deep").mkdir(parents=True)
    for name, key in (("a.txt", "A"), ("b.txt", "B"), ("deep/c.txt", "C")):
        Path("in", name).write_text(f"[{key}]")
    Path("in/bad.jpg").write_text("404")
    return dictate(receipts)


def test_a_row_for_each_file(inlaid, folder):
    status, out, err = inlaid(*EACH, "t.csv")
    assert (status, out) == (0, "")
    assert "3 with a problem" in err
    assert Path("t.csv").read_bytes().startswith(b"\xef\xbb\xbffile,shop,date,total,problem\r\n")
    _, a, b, bad, c = rows_of("t.csv")
    assert a == [str(Path("in/a.txt")), "'=Café, Ltd", "2024-06-15", "-12.50", ""]
    assert b[1:4] == ["", "", "7"]
    assert b[4].startswith("shop: is not shown; date: '03/04/2024' could be 2024-03-04 or")
    assert (bad[1:4], bad[4][:14]) == (["", "", ""], "is a text file")
    assert (c[2], c[4]) == ("", "date: '6805-10-20' is not a possible date")

    _, out, _ = inlaid("ask", "Read.", "--each", "in/[ab].txt", "in/a.txt", *FIELDS)
    assert list(csv.reader(out.splitlines())) == rows_of("t.csv")[:3]
    inlaid(*EACH, "t.jsonl", "--date-order", "dmy")
    a, b, *_ = map(json.loads, Path("t.jsonl").read_text().splitlines())
    assert (a["shop"], a["total"], a["problem"], b["date"]) == (
        "=Café, Ltd",
        -12.5,
        None,
        "2024-04-03",
    )


@pytest.mark.parametrize("out", ["t.csv", "t.jsonl"])
def test_a_killed_job_goes_on_and_corrections_stay(inlaid, folder, out):
    inlaid(*EACH, out)
    whole, asked = Path(out).read_bytes().replace(b"12.5", b"13.5"), folder.total()
    Path(out).write_bytes(whole[:-9])
    _, _, err = inlaid(*EACH, out)
    assert (Path(out).read_bytes(), folder.total() - asked) == (whole, 6)
    assert "2 from before" in err

    Path("in/bad.jpg").unlink()
    Path("in/0.txt").write_text("[C]")
    inlaid(*EACH, out)
    assert Path(out).read_bytes().index(b"0.txt") < Path(out).read_bytes().index(b"13.5")


def test_a_table_of_version_1_goes_on(inlaid, folder, smolvlm):
    shop = {"name": "shop", "kind": "text", "choices": [], "description": ""}
    asked = {"question": "Read.", "--model": str(smolvlm.folder), "--fields": [shop]}
    Path(".t.csv.inlaid").write_text(
        json.dumps({"version": 1, "question": asked | {"--max-tokens": 64}})
    )
    Path("t.csv").write_bytes(b"\xef\xbb\xbffile,shop,problem\r\nold.txt,Inn,\r\n")
    assert inlaid("ask", "Read.", "--each", "in/deep", "--fields=shop", "--out=t.csv")[0] == 0
    assert [shop for _, shop, _ in rows_of("t.csv")] == ["shop", "Inn", "Deli"]


def test_a_batch_line_takes_a_document(inlaid):
    Path("a.pdf").write_bytes(pages.lines("One", "Two"))
    parts = [{"type": "file", "file": {"file_data": "a.pdf", "pages": p}} for p in ("1", "1-2")]
    files.write(*(files.question(str(n), [part]) for n, part in enumerate(parts)))
    assert inlaid(*files.COMMAND)[0] == 0
    one, two = (row["response"]["body"]["usage"]["prompt_tokens"] for row in files.rows())
    assert two > 1.5 * one


def test_a_table_of_another_question_is_never_overwritten(inlaid, folder):
    inlaid(*EACH, "t.csv")
    before = Path("t.csv").read_bytes()
    Path("mine.csv").write_bytes(before)
    for arguments, cause in [
        (("ask", "Other.", *EACH[2:], "t.csv"), "was made with another question"),
        ((*EACH, "t.csv", "--fields", "shop"), "was made with another --fields"),
        ((*EACH, "t.csv", "--seed", "0"), "was made with another --seed"),
        ((*EACH, "mine.csv"), "no .mine.csv.inlaid says"),
        ((*EACH, "t.xlsx"), "must end in .csv or .jsonl"),
        ((*EACH, "u.csv", "--fields", "file"), "its own column 'file'"),
        ((*EACH, "u.csv", "--top-p", "2"), "--top-p"),
        ((*EACH, "u.csv", "--each", "absent/*.jpg"), "no file matches"),
    ]:
        status, _, err = inlaid(*arguments)
        assert (status, err.count("\n"), cause in err) == (2, 1, True), err
    assert Path("t.csv").read_bytes() == Path("mine.csv").read_bytes() == before
    assert inlaid(*EACH, "u.csv")[0] == 0  # A refused run leaves nothing in the way.

    Path("t.csv").write_bytes(saved := before.replace(b",", b";"))
    assert "is not the header" in inlaid(*EACH, "t.csv")[2]
    assert Path("t.csv").read_bytes() == saved


@pytest.mark.parametrize(
    ("logprob", "total", "problem"),
    [(0.0, 12.5, "was unsure of 12.50, or 9"), (-1.0, None, "may not be shown")],
)
def test_a_value_that_another_wording_does_not_confirm(inlaid, dictate, logprob, total, problem):
    dictate(lambda prompt, *_: "9" if "brief" in prompt else ("12.50.", logprob))
    status, out, err = inlaid("ask", "Read.", "photo.jpg", "--fields", "total:number")
    assert (status, json.loads(out)) == (0, {"total": total})
    assert problem in err


@pytest.mark.parametrize(
    ("day", "read", "status"), [("3 Mar 2024", "2024-03-03", 0), ("6805-10-20", None, 2)]
)
def test_a_schema_is_shown_and_its_dates_are_converted(inlaid, dictate, day, read, status):
    dictate(lambda prompt, *_: json.dumps({"days": [day] * ('"days"' in prompt)}))
    days = {"type": "array", "items": {"type": "string", "format": "date"}}
    schema = json.dumps({"type": "object", "properties": {"days": days}})
    code, out, err = inlaid("ask", "Read.", "photo.jpg", "--schema", schema)
    assert (code, json.loads(out), "days.0" in err) == (status, {"days": [read]}, bool(status))


DAY, NAME = {"type": "string", "format": "date"}, {"type": "string", "pattern": r"^\p{L}+$"}


@pytest.mark.parametrize(
    "pair",
    [{"prefixItems": [NAME, DAY]}, {"items": [{}, DAY]}],
    ids=["a pattern that `re` lacks", "a tuple of draft 7"],
)
def test_dates_are_found_in_any_schema_that_the_grammar_takes(inlaid, dictate, pair):
    dictate(lambda *_: '["Ann", "15.06.2024"]')
    schema = json.dumps({"type": "array", **pair})
    code, out, _ = inlaid("ask", "Read.", "photo.jpg", "--schema", schema)
    assert (code, json.loads(out)) == (0, ["Ann", "2024-06-15"])


def test_json_that_a_stop_string_cuts_is_explained(inlaid, dictate):
    dictate(lambda *_: '["a", "b"]')
    flags = "--schema", '{"type": "array"}', "--stop", ","
    code, _, err = inlaid("ask", "Read.", "photo.jpg", *flags)
    assert (code, "a stop string cut" in err) == (2, True)


def test_a_forced_value_is_flagged_and_cut_json_fails(inlaid):
    schema = {"type": "object", "properties": {"a": {"const": "xyz"}}, "required": ["a"]}
    flag = "--schema", json.dumps(schema | {"additionalProperties": False})
    _, out, _ = inlaid("ask", "Read.", "--each", "photo.jpg", *flag)
    assert out.splitlines()[1].startswith('photo.jpg,xyz,"a: the schema forced')
    for given in ([], ["photo.jpg"]):
        assert inlaid("ask", "Read.", *given, *flag, "--max-tokens", "2")[0] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_and_stdin(inlaid, dictate, encoding):
    dictate(lambda prompt, *_: prompt)
    Path("notes.txt").write_bytes("Café\r\nopens\r\n".encode(encoding))
    _, out, _ = inlaid("ask", "Sum up.", "notes.txt", "-", stdin="Thé".encode(encoding))
    assert "notes.txt:\nCafé\nopens\n\nThé\n\nSum up." in out


def test_a_document_on_stdin_and_text_that_is_ambiguous(inlaid):
    def tokens(*flags):
        _, out, _ = inlaid(
            "ask", "Q", "-", "--json", "--max-tokens=1", *flags, stdin=pages.lines("a", "b")
        )
        return json.loads(out)["prompt_tokens"]

    assert tokens() > 1.5 * tokens("--pages", "2")
    assert "save it as UTF-8" in inlaid("ask", "Q", "-", stdin="Café!".encode("cp1252"))[2]


def test_a_pipe_that_is_not_asked_for_is_not_read(monkeypatch, capsys):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w"):
        monkeypatch.setattr(sys, "stdin", stdin)
        _note_unread_stdin(["-"], "give -")
        assert not capsys.readouterr().err
        _note_unread_stdin([], "give -")
    assert "stdin is not read" in capsys.readouterr().err
