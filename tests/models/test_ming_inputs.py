"""Voices, speech codes and sentences."""

from argparse import Namespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inlaid.errors import CheckpointError, InputError
from inlaid.models.ming.codes import CodeBook
from inlaid.models.ming.sentences import LONGEST, split_sentences
from inlaid.models.ming.voices import load_voice, named_voice, voice_names
from inlaid.weights import Checkpoint
from tests.families.ming import files

COMMA, QUESTION = "\uff0c", "\uff1f"


@pytest.fixture
def voices(tmp_path, monkeypatch):
    monkeypatch.setenv("INLAID_VOICES", str(tmp_path / "voices"))
    return tmp_path / "voices"


def test_a_voice_that_was_saved_on_a_gpu(voices, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    path = files.write_voice(voices / "ann.pt")
    assert b"cuda:0" in path.read_bytes()
    entries = files.voice_entries()
    for voice in map(load_voice, [path, str(path), "ann", None]):
        assert (voice.name, voice.transcript) == ("ann", "Good day.")
        assert [list(voice.codes)] == entries["prompt_speech_token"].tolist()
        assert [list(voice.mel_codes)] == entries["flow_prompt_speech_token"].tolist()
        assert torch.equal(voice.speaker, entries["vp_emb"][0])
        assert torch.equal(voice.mel_speaker, entries["flow_embedding"][0])
        assert torch.equal(voice.mel, entries["prompt_speech_feat"][0])


def test_a_voice_without_a_reference_for_the_vocoder(voices):
    path = files.write_voice(voices / "a.pt", flow_prompt_speech_token=None, flow_embedding=None)
    voice = load_voice(path)
    assert (voice.mel_codes, voice.mel.shape) == ((), (0, 80))
    assert torch.equal(voice.mel_speaker, voice.speaker)


def test_the_default_voice_suits_the_text(voices):
    for name in ["ann", "eng_v2", "luna_v2"]:
        files.write_voice(voices / f"{name}.pt")
    assert voice_names() == ["ann", "eng_v2", "luna_v2"]
    assert [load_voice(None, text).name for text in ["Hi", "你好"]] == ["eng_v2", "luna_v2"]


def test_a_missing_voice_comes_with_directions(voices):
    with pytest.raises(InputError, match=r'curl .*voices/luna_v2.pt" https://\S+/luna_v2.pt$'):
        load_voice(None, "你好")
    files.write_voice(voices / "ann.pt")
    with pytest.raises(InputError, match=r"curl .*/eng_v2.pt$"):
        load_voice("eng_v2")
    with pytest.raises(InputError, match=r"no voice 'bob'.*choose from ann$"):
        load_voice("bob")
    with pytest.raises(InputError, match="no such file"):
        load_voice(voices / "bob.pt")
    with pytest.raises(InputError, match="not int"):
        load_voice(3)


def test_a_name_stays_in_the_folder(voices):
    outside = files.write_voice(voices.parent / "bob.pt")
    voices.mkdir()
    for name in ["../bob", str(outside), str(outside.with_suffix("")), "\0"]:
        with pytest.raises(InputError, match="there is no voice"):
            named_voice(name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt_text": None}, "needs a prompt_text"),
        ({"flow_embedding": None}, "no tensor flow_embedding"),
        ({"vp_emb": torch.ones(192)}, r"vp_emb is \[192\]"),
        ({"vp_emb": torch.full((1, 192), torch.nan)}, "vp_emb must be finite"),
        ({"prompt_speech_token": torch.ones(1, 5)}, "whole numbers"),
        ({"prompt_speech_token": torch.tensor([[-1]])}, "whole numbers"),
        ({"prompt_speech_token": torch.ones(1, 1501).int()}, "1501 codes"),
        ({"prompt_speech_feat": torch.ones(1).expand(1, 10**9, 80)}, "1000000000"),
        ({"more": torch.ones(3 << 20)}, "larger than 8 MiB"),
        ({"more": Namespace()}, "only plain data"),
    ],
)
def test_faulty_voices(voices, changes, message):
    with pytest.raises(InputError, match=message):
        load_voice(files.write_voice(voices / "ann.pt", **changes))


def test_files_that_are_no_voices(voices):
    path = files.write_voice(voices / "ann.pt")
    for content in [path.read_bytes()[:2000], b"", b"RIFF....WAVEfmt ", b"404: Not Found"]:
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged, or was not written by"):
            load_voice("ann")


@pytest.fixture
def checkpoint(tmp_path):
    files.write_code_book(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    return Checkpoint(tmp_path)


def test_ids_to_codes_and_back(checkpoint):
    book = CodeBook(checkpoint)
    assert book.to_ids([4, 5, 5, 0, 1]) == [66, 5, 64]
    assert book.to_codes([66, -1, 5, book.size, 64]) == [4, 5, 5, 0, 1]
    codes = files.codes("many", 2000)
    assert [code for i in book.to_ids(codes) for code in book.to_codes([i])] == codes
    assert book.to_ids([]) == book.to_codes([]) == []
    with pytest.raises(InputError, match="no speech code 64"):
        book.to_ids([64])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("char_mapping.txt", "0\ta\n\nb\t1\n", "line 3"),
        ("char_mapping.txt", "0\ta\n1\ta\n", "line 2"),
        ("char_mapping.txt", "0\ta\n0\tb\n", "a code twice"),
        ("tokenizer.json", "{", "cannot read s3_bpe/tokenizer.json"),
    ],
)
def test_faulty_code_books(checkpoint, file, text, message):
    checkpoint.require(f"s3_bpe/{file}").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        CodeBook(checkpoint)


@pytest.mark.parametrize(
    "pieces",
    [
        ["Hi. We waited for an hour at the gate to see Dr. J. Smith.", "He paid $3.50, or so."],
        ['She turned around and asked us, "Is that really so?"', "It was."],
        ["We had bought apples, pears, plums, etc. and then went home.", "Good."],
        ["So " + "very " * 20 + "long,", "and " * 20 + "on."],
        [("word " * 30).strip(), "word"],
        [f"今天天气很好{COMMA}我们去公园散步吧。", f"好吗{QUESTION}"],
        ["长" * 30 + COMMA, "长" * 50, "长。"],
        ["x" * 150, "x"],
    ],
)
def test_where_text_is_cut(pieces):
    gap = " " if " " in pieces[0] else ""
    assert list(split_sentences(gap.join(pieces))) == pieces


def test_white_space_and_silence():
    assert list(split_sentences("Title\r\n\r\n***\n\n One\nline.\t")) == ["Title", "One line."]
    assert list(split_sentences("")) == list(split_sentences(" ... \n")) == []
    with pytest.raises(InputError, match="no room"):
        list(split_sentences("Hello", fits=lambda _: False))


@given(
    st.lists(
        st.sampled_from([*'aZ9好。.,!" \n', COMMA, "Mr. ", "long" * 20]) | st.text(max_size=3)
    ),
    st.integers(1, 200),
)
def test_no_piece_is_too_long_and_nothing_is_lost(parts, room):
    text = "".join(parts) * 5
    pieces = list(split_sentences(text, lambda piece: len(piece) <= room))
    assert all(0 < len(piece) <= min(room, LONGEST) for piece in pieces)
    assert [*filter(str.isalnum, "".join(pieces))] == [*filter(str.isalnum, text)]
