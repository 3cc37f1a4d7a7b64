from contextlib import closing
from pathlib import Path

import pytest

from inlaid import InlaidError
from inlaid.batch.request_file import RequestFile
from inlaid.batch.results import Results
from tests.batch.files import COMMAND, question, rows, running, text_of, write, written
from tests.server.running import until

OUT = Path("out.jsonl")
ANSWERED = {"custom_id": "a", "response": {}, "error": None}


def request_file():
    return RequestFile(Path("in.jsonl"), 1000, ["model"])


def test_a_killed_job_resumes_with_nothing_lost_or_doubled(inlaid, engine, smolvlm):
    write(*(question(number) for number in range(600)))
    with running(smolvlm.folder) as job:
        until(lambda: written() > 20 or job.poll() is not None)
    kept = OUT.read_bytes()[:-40]  # As if the kill had come within a write.
    OUT.write_bytes(kept)
    earlier = written()
    assert 20 <= earlier < 599

    status, _, err = inlaid(*COMMAND, "--device=cpu")
    assert (status, err) == (0, f"[600 results in out.jsonl, {earlier} from before, 0 failed]\n")
    assert OUT.read_bytes().startswith(kept.rpartition(b"\n")[0])
    assert [row["custom_id"] for row in rows()] == list(range(600))
    for row in rows()[::20]:
        assert text_of(row) == engine.chat(f"Is {row['custom_id']} there?", max_tokens=4).text

    finished = OUT.read_bytes()
    assert inlaid(*COMMAND, "--precision=int3")[0] == 0  # No model is loaded.
    assert OUT.read_bytes() == finished


@pytest.mark.parametrize("tail", [b"", b"\0" * 9])  # A power cut can leave zeros.
def test_a_cut_at_any_byte_undoes_only_that_row(tmp_path, monkeypatch, tail):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)
    write(question("a"), question("b"))
    with closing(Results(OUT, request_file())) as results:
        for number in (2, 2, 1):
            results.append(number, ANSWERED)
    whole = OUT.read_bytes()
    assert written() == 2
    for size in range(len(whole) + 1):
        OUT.write_bytes(whole[:size] + tail)
        with closing(Results(OUT, left := request_file())) as results:
            assert left.left == 2 - whole[:size].count(b"\n")
            for line in reversed(list(left)):
                results.append(line.number, ANSWERED)
        assert OUT.read_bytes() == whole


def test_mended_and_added_lines_are_answered_and_no_others(inlaid):
    write(question("a"), "{", "[")
    inlaid(*COMMAND)
    a, _, still_bad = rows()
    write(question("a"), question("b"), "[", question("d"))
    assert inlaid(*COMMAND)[0] == 0
    assert rows()[::2] == [a, still_bad]
    assert [(row["custom_id"], row["error"]) for row in rows()[1::2]] == [("b", None), ("d", None)]


def test_results_of_another_job_are_refused_and_kept(inlaid, llama):
    write(question("a"))
    inlaid(*COMMAND)
    OUT.write_bytes(before := OUT.read_bytes() + b'{"id')
    assert "another --model" in inlaid(*COMMAND, model=llama.folder)[2]
    write(question("a", "Something else"))
    status, _, err = inlaid(*COMMAND)
    assert (status, OUT.read_bytes()) == (2, before)
    assert "not for line 1 of in.jsonl" in err


@pytest.mark.parametrize(
    "name", ["in.jsonl", "photo.jpg", "note.txt", "spaced.txt", "signed.jsonl"]
)
def test_no_other_file_is_written_over(inlaid, name):
    write(question("a"))
    Path("note.txt").write_text("One line, with no end")
    Path("spaced.txt").write_text("\nThe same, after a blank one")
    with closing(Results(Path("signed.jsonl"), request_file())) as results:
        results.append(1, ANSWERED | {"error": {"message": "failed"}})
    with Path("signed.jsonl").open("a") as file:
        file.write("Checked on Monday")
    before = Path(name).read_bytes()
    status, _, err = inlaid("batch", "in.jsonl", "--out", name)
    assert (status, Path(name).read_bytes()) == (2, before)
    assert "not a result" in err


def test_two_jobs_do_not_share_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(question("a"))
    with closing(Results(OUT, request_file())), pytest.raises(InlaidError, match="another job"):
        Results(OUT, request_file())
