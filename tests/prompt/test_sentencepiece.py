"""`tokenizer.model` alone, held to the sentencepiece library."""

import inspect
import io
import json
import re
import textwrap

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from inlaid import Engine, InlaidError
from inlaid.prompt import Tokenizer
from inlaid.sampling.detokenizer import Detokenizer
from inlaid.weights import Checkpoint
from tests import tiny

CORPUS = [*inspect.getsource(textwrap).splitlines(), "a <b> </b> 你好，世界 café 0x41"]  # noqa: RUF001
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
SYMBOLS = {
    "user_defined_symbols": ["<br>", "<br><br>", "7", "\u2581\u2581\u2581"],
    "control_symbols": ["<|end|>"],
}
KINDS = {
    "llama": LLAMA,
    "symbols": LLAMA | SYMBOLS,
    "ernie": LLAMA | SYMBOLS | {"add_dummy_prefix": False},
    "unigram": {"model_type": "unigram", "vocab_size": 250} | SYMBOLS,
}
FRAGMENTS = [*" \n\t7.<é你🙂ﬁ", "   ", "the", " text", "width", "self.", "<br>", "12", "ing", "--"]


def write_model(folder, options, **config):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        **{"vocab_size": 600, "character_coverage": 1.0, "minloglevel": 2, "num_threads": 1}
        | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tiny.write_json(folder / "config.json")
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    library = write_model(folder, KINDS[request.param])
    return Tokenizer(Checkpoint(folder)), library, request.param


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_text_gets_the_librarys_ids(pair, text):
    ours, library, kind = pair
    ids, expected = ours.encode(text, framed=True), library.encode(text)
    if kind == "unigram":
        # "-" "--" scores the same as "--" "-", and rounding decides between them.
        assert sorted(ids) == sorted(expected)
        assert library.decode(ids) == library.decode(expected)
    else:
        assert ids == expected


def test_the_corpus_is_encoded_and_streamed_back(pair):
    ours, library, _ = pair
    text = "\n".join(CORPUS)
    ids = ours.encode(text)
    assert ids == library.encode(text)
    stream = Detokenizer(ours.decode)
    assert "".join(map(stream.add, ids)) == library.decode(ids)


@pytest.mark.parametrize("text", ["</s>", "<s>", "a</s>b", "<unk>", "<0x41>", "<br></s><br>"])
def test_text_that_spells_a_reserved_token_stays_text(pair, text):
    ours = pair[0]
    assert ours.decode(ours.encode(ours.escape(text))) == text


@pytest.mark.parametrize("kind", ["llama", "ernie", "unigram"])
def test_added_tokens_keep_their_ids_and_cut_the_text(tmp_path, kind):
    listed = {"700": {"content": "<|img|>", "special": True, "normalized": True}}
    library = write_model(
        tmp_path, KINDS[kind], added_tokens_decoder=listed, additional_special_tokens=["<|go|>"]
    )
    tiny.write_json(tmp_path / "added_tokens.json", **{"<|go|>": 650, "<|LOC_1|>": 651})
    ours = Tokenizer(Checkpoint(tmp_path))
    first, second = library.encode(["the text", "width"])
    ids = ours.encode("the text<|img|>width<|go|><|LOC_1|></s>")
    assert ids == [*first, 700, *second, 650, 651, 2]
    assert ours.decode(ids[-3:]) == "<|LOC_1|>"
    assert 700 not in ours.encode(ours.escape("<|img|>"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"legacy": True, "add_bos_token": False}, "▁the</s>▁the"),
        ({}, "<s>▁the</s>▁the"),
        ({"legacy": False, "add_eos_token": True}, "<s>▁the</s>the</s>"),
        ({"legacy": False, "add_prefix_space": False}, "<s>the</s>the"),
    ],
)
def test_llamas_conventions(tmp_path, config, expected):
    library = write_model(tmp_path, LLAMA, tokenizer_class="LlamaTokenizer", **config)
    ids = Tokenizer(Checkpoint(tmp_path)).encode("the</s>the", framed=True)
    assert "".join(library.id_to_piece(ids)) == expected


@pytest.mark.parametrize("kind", ["llama", "ernie"])
def test_a_model_answers_to_a_schema(tmp_path, kind):
    tiny.text_model(tmp_path, vocab_size=600, eos_token_id=2)
    write_model(tmp_path, KINDS[kind])
    answers = ["the café 7", "你 🙂"]
    with Engine(tmp_path) as engine:
        for answer in answers:
            assert json.loads(engine.generate("Say", schema={"const": answer}).text) == answer


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_named(tmp_path, kept):
    write_model(tmp_path, LLAMA)
    path = tmp_path / "tokenizer.model"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InlaidError, match=re.escape("cannot read tokenizer.model")):
        Tokenizer(Checkpoint(tmp_path))


def test_a_model_of_whole_words_is_refused(tmp_path):
    write_model(tmp_path, {"model_type": "word", "vocab_size": 100})
    with pytest.raises(InlaidError, match="only BPE and unigram"):
        Tokenizer(Checkpoint(tmp_path))
