"""Converts between speech codes and the talker's tokens, a BPE with a character for each code."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from inlaid.errors import InputError, one_line
from inlaid.weights import Checkpoint

TOKENIZER_FILE, MAPPING_FILE = "s3_bpe/tokenizer.json", "s3_bpe/char_mapping.txt"


class CodeBook:
    """The BPE over speech codes. The talker's ids are these plus its text vocabulary's size."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require(TOKENIZER_FILE)
        text = checkpoint.read_text(TOKENIZER_FILE)
        try:
            self._tokenizer = Tokenizer.from_str(text or "")
        except Exception as error:  # It raises nothing narrower.
            raise checkpoint.unreadable(TOKENIZER_FILE, one_line(error)) from None
        self.size: int = self._tokenizer.get_vocab_size()
        self._codes = _read_mapping(checkpoint)
        self._characters = {code: character for character, code in self._codes.items()}

    def to_ids(self, codes: Sequence[int]) -> list[int]:
        try:
            text = "".join(self._characters[code] for code in codes)
        except KeyError as error:
            raise InputError(f"this model has no speech code {error}; use another voice") from None
        return self._tokenizer.encode(text).ids

    def to_codes(self, ids: Sequence[int]) -> list[int]:
        """The codes of `ids`, which may be converted one at a time. An unknown id gives none."""
        text = self._tokenizer.decode([i for i in ids if 0 <= i < self.size])
        return [self._codes[character] for character in text if character in self._codes]


def _read_mapping(checkpoint: Checkpoint) -> dict[str, int]:
    checkpoint.require(MAPPING_FILE)
    codes: dict[str, int] = {}
    for number, line in enumerate((checkpoint.read_text(MAPPING_FILE) or "").split("\n"), 1):
        match line.split():
            case []:
                pass
            case [code, letter] if code.isdecimal() and len(letter) == 1 and letter not in codes:
                codes[letter] = int(code)
            case _:
                cause = f"line {number} is not a code and a character of its own"
                raise checkpoint.unreadable(MAPPING_FILE, cause)
    if not codes or len(set(codes.values())) < len(codes):
        raise checkpoint.unreadable(MAPPING_FILE, "it is empty, or lists a code twice")
    return codes
