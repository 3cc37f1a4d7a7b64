"""What was left out of an input is told in every kind of result."""

import json

import pytest

from inlaid import Engine, Image
from tests import tiny
from tests.server.running import CHAT, asking, data_url, encoded, part

SCAN = encoded(tiny.picture(40, 40, 1), "TIFF", save_all=True, append_images=[tiny.picture(40, 40)])


def test_a_known_file_warns_again_under_its_new_name(engine, tmp_path):
    lines = []
    for name in ("private.tif", "copy.tif"):
        (tmp_path / name).write_bytes(SCAN)
        lines += engine.chat([Image(tmp_path / name)], max_tokens=1).warnings
    assert engine._service.expansions.hits == 1
    assert lines[0].startswith(f"{tmp_path / 'private.tif'}: ")
    assert lines[1:] == [lines[0].replace("private", "copy")]
    assert engine.generate("<image>", [Image(SCAN)], max_tokens=1).warnings
    assert not engine.chat([Image(tiny.picture(40, 40))], max_tokens=1).warnings


def test_vectors_warn_through_python_with_the_inputs_number(siglip):
    with Engine(siglip.folder) as engine, pytest.warns(UserWarning, match="^input 1: .*page"):
        engine.embed(["a scan", Image(SCAN)])


def test_a_response_has_warnings_only_where_there_are_any(server):
    body = asking(part("image", data_url(SCAN)), n=2)
    (line,) = server.call(CHAT, body).json["warnings"]
    assert "page" in line
    assert "warnings" not in server.call(CHAT, asking("hi")).json

    events = server.call(CHAT, body | {"stream": True}).text.strip().split("\n\n")[:-1]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [c["warnings"] for c in chunks if c["choices"][0]["finish_reason"]] == [[line]] * 2

    vectors = server.call("/v1/embeddings", {"input": ["a scan", {"image": data_url(SCAN)}]})
    assert vectors.json["warnings"] == [f"input 1: {line}"]
