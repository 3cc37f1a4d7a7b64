"""Where words and sentences end, in scripts with spaces and without."""

import re
import unicodedata

# Thai, Lao, Tibetan, Burmese, Khmer, and the characters and punctuation of Chinese and Japanese.
UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f"
    "\U00020000-\U0003134f"
)
_UNSPACED = re.compile(f"[{UNSPACED}]")
_CLOSING = "[\"')\\]\u00bb\u2019\u201d\u300d\u300f\uff09]*"
_SENTENCE_END = re.compile(
    f"[.!?\u061f\u06d4\u0964\u0965\u104b\u17d4\u2026\u3002\uff01\uff1f]{_CLOSING}$"
)
_CLAUSE_END = re.compile(f"[,;:\u060c\u061b\u2013\u2014\u3001\uff0c\uff1a\uff1b]{_CLOSING}$")
_ABBREVIATION = re.compile(r"\b(?:Mrs?|Ms|Dr|Prof|St|vs|[A-HJ-Z])\.$")
# Thai and Lao write some vowels before their consonant. Japanese has small kana and a long mark.
_LEADING = re.compile("[\u0e40-\u0e44\u0ec0-\u0ec4]")
_TRAILING = re.compile(
    "[\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3\u3005\u3063\u3083\u3085\u3087\u30c3\u30e3\u30e5\u30e7\u30fc]"
)


def ends_sentence(word: str) -> bool:
    return bool(_SENTENCE_END.search(word)) and not _ABBREVIATION.search(word)


def ends_clause(word: str) -> bool:
    return bool(_CLAUSE_END.search(word))


def is_unspaced(before: str, after: str) -> bool:
    """Whether two texts meet in a script that has no spaces."""
    return bool(_UNSPACED.search(before[-1:] + after[:1]))


def is_word_break(before: str, after: str) -> bool:
    """Without spaces, a word may end at any character that can end a line."""
    if not (before.strip() and after):
        return False
    if before[-1].isspace() or after[0].isspace():
        return True
    last, first = unicodedata.category(before[-1]), unicodedata.category(after[0])
    leads = last in ("Ps", "Pi") or _LEADING.match(before[-1])
    trails = (first[0] in "MP" and first not in ("Ps", "Pi")) or _TRAILING.match(after)
    return is_unspaced(before, after) and not (leads or trails)


def columns(text: str) -> int:
    """A wide character, as in Chinese, takes two."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
