import json
import subprocess
import sys

import numpy as np
import pytest

from inlaid import Image, Video
from tests import tiny
from tests.media.makers import make_video, make_wav


def test_ask_streams_the_answer_and_says_when_it_is_cut(inlaid, engine):
    status, out, err = inlaid("ask", "What?", "photo.jpg", "--max-tokens", "9", "--ignore-eos")
    expected = engine.chat([Image("photo.jpg"), "What?"], max_tokens=9, ignore_eos=True)
    assert (status, out) == (0, expected.text.lstrip(" ") + "\n")
    assert "cut at 9 tokens" in err


def test_flags_reach_the_files_that_they_apply_to(inlaid, engine, tmp_path):
    make_video(tmp_path / "clip.mp4", [np.array(tiny.picture(64, 48, i)) for i in range(30)], 5)
    (tmp_path / "clip.mp4").rename("misnamed.png")
    flags = "--json --detail low --max-frames 2 --max-tokens 5 --temperature 1 --seed 2"
    _, out, _ = inlaid("ask", "Q", "photo.jpg", "misnamed.png", *flags.split(), "--logit-bias=7=3")
    media = [Image("photo.jpg", detail="low"), Video("misnamed.png", max_frames=2)]
    expected = engine.chat([*media, "Q"], max_tokens=5, temperature=1, seed=2, logit_bias={7: 3})
    reply = json.loads(out)
    assert (reply["token_ids"], reply["prompt_tokens"]) == (
        expected.token_ids,
        expected.prompt_tokens,
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Q", "absent.jpg"], "absent.jpg: no such file"),
        (["photo.jpg"], "the question comes first"),
        (["photo.jpg", "What is this?"], "the question comes first"),
        (["Q", "empty.jpg"], "empty.jpg: is empty"),
        (["Q", "cut.jpg"], "cut.jpg: is truncated"),
        (["Q", "paper.pdf", "--pages", "2"], "has 1 page, and no page 2"),
        (["Q", "sound.wav", "--no-transcribe"], "takes no audio"),
        (["Q", "-m", "other"], "architecture 'mamba'"),
        (["x" * 2000], "too long"),
        (["Q", "--top-p", "2"], "--top-p"),
        (["Q", "--logit-bias", "7"], "--logit-bias"),
        (["Q", "--frobnicate"], "--frobnicate"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_one_line_and_status_2(inlaid, tmp_path, arguments, cause):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "photo.jpg").read_bytes()[:900])
    (tmp_path / "sound.wav").write_bytes(make_wav(np.zeros(800, np.int16), 8000))
    tiny.picture(9, 9).save("paper.pdf")
    (tmp_path / "other").mkdir()
    tiny.write_json(tmp_path / "other/config.json", model_type="mamba")
    status, out, err = inlaid("ask", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_chat_remembers_survives_mistakes_and_clears(inlaid):
    lines = b"/file absent.png\n/file photo.jpg\nWhat?\nAnd?\n/clear\nAnew\n/exit\nUnread\n"
    status, out, err = inlaid("chat", "--json", "--max-tokens", "4", stdin=lines)
    first, second, third = map(json.loads, out.splitlines())
    assert status == 0
    assert "absent.png: no such file" in err
    assert third["prompt_tokens"] < second["cached_tokens"] < second["prompt_tokens"]
    assert first["prompt_tokens"] < second["prompt_tokens"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_chat_reads_a_script_however_it_was_saved(inlaid, engine, encoding, newline):
    script = newline.join(["/file\tphoto.jpg", "Café?", ""]).encode(encoding)
    reply = json.loads(inlaid("chat", "--json", "--max-tokens", "1", stdin=script)[1])
    expected = engine.chat([Image("photo.jpg"), "Café?"], max_tokens=1)
    assert reply["prompt_tokens"] == expected.prompt_tokens


def test_chat_goes_on_after_a_typo_and_bytes_that_are_not_text(inlaid):
    lines = b"caf\xe9\n/fiel photo.jpg\n/etc is what?\n"
    status, out, err = inlaid("chat", "--json", "--max-tokens", "1", stdin=lines)
    assert (status, out.count("\n"), err.count("is it UTF-8?")) == (0, 2, 1)
    assert "did you mean /file?" in err


def test_info_plans_memory(inlaid):
    facts = json.loads(inlaid("info", "--json", "--memory", "1MiB", "--threads", "3")[1])
    assert (facts["threads"], facts["memory_plan"]["fits"]) == (3, False)
    assert "smolvlm" in facts["families"]
    assert "kv cache" in inlaid("info")[1]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "inlaid", "ask", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--max-tokens" in result.stdout
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_ask_with_a_schema(inlaid, tmp_path, encoding):
    schema = '{"enum": ["süß"]}'
    if encoding:
        (tmp_path / "schema.json").write_text(schema, encoding)
    assert inlaid("ask", "Q", "--schema", "schema.json" if encoding else schema)[1] == '"süß"\n'


def test_an_animation_is_a_video_if_frames_are_asked_for(inlaid, engine):
    first, *rest = (tiny.picture(48, 48, seed) for seed in range(3))
    first.save("moving.gif", save_all=True, append_images=rest, duration=1000)
    for flags, item in ([], Image("moving.gif")), (["--fps=1"], Video("moving.gif", fps=1)):
        _, out, _ = inlaid("ask", "What?", "moving.gif", "--json", "--max-tokens=1", *flags)
        expected = engine.chat([item, "What?"], max_tokens=1)
        assert json.loads(out)["prompt_tokens"] == expected.prompt_tokens
