import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from inlaid import Engine, Image, InlaidError
from inlaid.batch import BatchActor
from inlaid.batch.client import IN_FLIGHT, BatchClient
from inlaid.batch.lines import Line
from inlaid.server.settings import Settings
from tests.batch.files import COMMAND, COMPLETIONS, EMBEDDINGS, line, question, rows, text_of, write
from tests.server.running import part


def test_each_route_gives_the_engines_answers(inlaid, engine, siglip):
    looking = [part("image", "photo.jpg"), {"type": "text", "text": "What?"}]
    write(
        question("chat", looking),
        line("raw", COMPLETIONS, prompt="the cat", max_tokens=3),
        line(7, EMBEDDINGS, input=["a cat", {"image": "photo.jpg"}]),
    )
    status, out, err = inlaid(*COMMAND, "-m", str(siglip.folder))
    assert (status, out, err) == (0, "", "[3 results in out.jsonl, 0 failed]\n")
    chat, raw, vectors = found = rows()
    assert [(r["custom_id"], r["response"]["status_code"], r["error"]) for r in found] == [
        (name, 200, None) for name in ("chat", "raw", 7)
    ]
    assert text_of(chat) == engine.chat([Image("photo.jpg"), "What?"], max_tokens=4).text
    (choice,) = raw["response"]["body"]["choices"]
    assert choice["text"] == engine.generate("the cat", max_tokens=3).text
    with Engine(siglip.folder) as embedder:
        expected = embedder.embed(["a cat", Image("photo.jpg")])
    data = vectors["response"]["body"]["data"]
    np.testing.assert_array_equal(np.float32([entry["embedding"] for entry in data]), expected)


def test_a_bad_line_gets_an_error_with_its_number_and_harms_no_other(inlaid, siglip):
    faults = [
        (question("cut")[:-9], "not valid JSON"),
        ("[1]", "one object"),
        ("[" * 5000, "too deeply"),
        ('{"url": "/v1/embeddings"}', "needs a custom_id"),
        (question("first"), "same custom_id as line 1"),
        (line("speech", "/v1/audio/speech"), "url must be"),
        (question("get").replace("POST", "GET"), "must be POST"),
        (question("stream", stream=True), "cannot stream"),
        (question("huge", "x" * 30_000), "--max-body"),
        (question("long", "x" * 2000), "too long"),
        (question("field", frobnicate=1), "frobnicate is not supported"),
        (question("other", model="gpt-4o"), "'gpt-4o' is not served"),
        (question("outside", [part("image", str(siglip.folder / "config.json"))]), "media-folder"),
        (line("vector", EMBEDDINGS, input="a"), "cannot embed"),
    ]
    write(question("first"), "", *(text for text, _ in faults), question("last"))
    with Path("in.jsonl").open("ab") as file:
        file.write(question("latin", "café").encode("latin-1"))
    status, _, err = inlaid(*COMMAND, "--max-body", "20KB")
    first, *failed, last, latin = rows()
    assert (status, first["error"], last["error"]) == (0, None, None)
    for number, (row, (_, cause)) in enumerate(zip(failed, faults, strict=True), 3):
        assert row["error"]["message"].startswith(f"line {number}: ")
        assert cause in row["error"]["message"]
    assert [row["custom_id"] for row in failed[3:6]] == [None, "first", "speech"]
    assert failed[-1]["response"]["status_code"] == 400
    assert "UTF-8" in latin["error"]["message"]
    assert "15 failed, such as line 3: " in err


@pytest.mark.parametrize(
    ("encoding", "mark", "ending"),
    [
        ("utf-8", "\ufeff", "\r\n"),
        ("utf-8", "", "\r"),
        ("utf-16-le", "\ufeff", "\r\n"),
        ("utf-16-be", "\ufeff", "\n"),
        ("utf-16-le", "", "\n"),
    ],
)
def test_files_as_people_save_them(inlaid, engine, encoding, mark, ending):
    content = "Ċafé\u2028😀"  # In UTF-16, the first letter has a byte of 10.
    lines = [mark + question("a", content), "", " \t", mark + question("b", content)]
    Path("in.jsonl").write_bytes(ending.join(lines).encode(encoding))
    assert inlaid(*COMMAND)[0] == 0
    reply = engine.chat(content, max_tokens=4)
    assert [
        (row["line"], text_of(row), row["response"]["body"]["usage"]["prompt_tokens"])
        for row in rows()
    ] == [(number, reply.text, reply.prompt_tokens) for number in (1, 4)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.jsonl", "--out", "out.jsonl"], "absent.jsonl: cannot be read"),
        (["blank.jsonl", "--out", "out.jsonl"], "is empty"),
        ([".", "--out", "out.jsonl"], "must be a file"),
        (["in.jsonl", "--out", "."], "must be a file"),
        (["in.jsonl", "--out", "photo.jpg/out.jsonl"], "cannot be written"),
        (["in.jsonl", "--out", "out.jsonl", "--precision", "int3"], "precision must be"),
    ],
)
def test_bad_input_is_one_line_and_status_2(inlaid, arguments, cause):
    write(question("a"))
    Path("blank.jsonl").write_text("\n \n")
    status, out, err = inlaid("batch", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_without_the_flag_the_file_names_its_models(tmp_path, monkeypatch, llama, siglip):
    from inlaid.cli import app

    monkeypatch.chdir(tmp_path)
    models = [str(llama.folder), str(siglip.folder)]
    write(question("a", model=models[0]), line("b", EMBEDDINGS, input="b", model=models[1]))
    app(list(COMMAND), standalone_mode=False)
    assert [row["response"]["body"]["model"] for row in rows()] == models


@pytest.mark.parametrize(("padding", "most"), [(0, IN_FLIGHT), (10_000, 10)])
def test_lines_are_drawn_only_as_there_is_room(llama, padding, most):
    drawn = []

    def lines():
        for number in range(3 * IN_FLIGHT):
            drawn.append(number)
            yield Line(number, question(number) + " " * padding)

    with closing(BatchClient(Settings([str(llama.folder)], max_body=100_000))) as client:
        held = [len(drawn) - done for done, _ in enumerate(client.answer(lines()))]
    assert (len(held), max(held)) == (3 * IN_FLIGHT, most)


def test_the_actor_keeps_order_and_other_columns(llama):
    requests = [question("slow", max_tokens=60, ignore_eos=True), "{", question("quick")]
    with closing(BatchActor(llama.folder, precision="fp32")) as actor:
        batch = actor({"request": np.array(requests, object), "tag": np.arange(3)})
        with pytest.raises(InlaidError, match="column 'request'"):
            actor({"text": requests})
    slow, bad, quick = map(json.loads, batch.pop("result"))
    assert {name: list(column) for name, column in batch.items()} == {"tag": [0, 1, 2]}
    assert (slow["custom_id"], bad["error"]["code"]) == ("slow", "invalid_json_line")
    with Engine(llama.folder, precision="fp32") as engine:
        assert text_of(quick) == engine.chat("Is quick there?", max_tokens=4).text
