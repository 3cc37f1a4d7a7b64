"""A PDF's own text, as a draft of its reading and as a check on it."""

import re
import unicodedata
from collections import Counter

# pdfium's marks for a hyphen that only breaks a word at the end of a line.
_BROKEN_WORD = re.compile("[\x02\ufffe\xad]\\s*")
LEAST_WORDS = 20  # A layer with fewer says too little.
MOST_MISSING = 0.25  # Labels in figures, and formulas, are missing from any reading.


def as_draft(layer: str) -> str:
    """The text on one line, as the model writes a paragraph, with ligatures spelled out."""
    return " " + " ".join(unicodedata.normalize("NFKC", _BROKEN_WORD.sub("", layer)).split())


def missing_share(layer: str, reading: str) -> float:
    """The share of the layer's words that the reading lacks; 0 if that is not worth a warning."""
    expected = _words(as_draft(layer))
    if expected.total() < LEAST_WORDS:
        return 0
    share = (expected - _words(unicodedata.normalize("NFKC", reading))).total() / expected.total()
    return share if share > MOST_MISSING else 0


def _words(text: str) -> Counter[str]:
    """In scripts without spaces, each character counts as a word."""
    return Counter(re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.casefold()))
