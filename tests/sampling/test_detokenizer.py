import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from inlaid.sampling.detokenizer import Detokenizer, MarkerScanner
from tests import tiny

BYTES = tiny.tokenizer().backend_tokenizer


def pieces_of(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer.decode)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@given(st.lists(st.integers(0, tiny.VOCAB - 1), max_size=40))
def test_pieces_join_to_the_whole_text(token_ids):
    assert "".join(pieces_of(BYTES, token_ids)) == BYTES.decode(token_ids)


def test_a_character_waits_for_its_last_byte():
    token_ids = BYTES.encode("a🙂").ids
    assert pieces_of(BYTES, token_ids) == ["a", "", "", "", "🙂", ""]
    assert pieces_of(BYTES, token_ids[:3]) == ["a", "", "", "\ufffd"]


@given(st.lists(st.integers(0, 4), max_size=12))
def test_spaces_survive_a_decoder_that_strips_the_first(token_ids):
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "▁a": 1, "b": 2, "▁▁": 3}, []))
    words.add_special_tokens(["</s>"])
    words.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    assert "".join(pieces_of(words, token_ids)) == words.decode(token_ids)


@given(
    st.lists(st.text("ab", max_size=3), max_size=10),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_where_a_marker_is_first_complete(pieces, markers):
    scanner, given_out, found = MarkerScanner(markers), "", None
    for piece in pieces:
        if not found:
            text, found = scanner.add(piece)
            given_out += text
    whole = "".join(pieces)
    if found:
        assert whole.startswith(given_out + found)
        assert not any(marker in (given_out + found)[:-1] for marker in markers)
    else:
        assert not any(marker in whole for marker in markers)
        assert given_out + scanner.held == whole
        assert not scanner.held or any(marker.startswith(scanner.held) for marker in markers)
