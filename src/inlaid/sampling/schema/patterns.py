"""Rewrites regular expressions for llguidance, which has no look-around and no word boundary."""

import re

# An escape, a class, the opening of a look-around, a counted repeat, or any other character.
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|\{[0-9]+(?:,[0-9]*)?\}|.", re.DOTALL)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
# `(?!^[abc]*$)` asks for a character that is none of these, and `(?![abc])` for it to come first.
_NOT_ONLY = re.compile(r"\^?\[(?!\^)((?:\\.|[^\]\\])+)\]\*\$")
_NOT_FIRST = re.compile(r"\[(?!\^)((?:\\.|[^\]\\])+)\]|(\\[^bB1-9]|\w)")
# How pydantic begins a Decimal's pattern. With limits on the digits, it leaves the end open.
_DECIMAL = "^(?!^[-+.]*$)"
# Verbose mode, a comment, or a class that holds a bare `]`. `_TOKEN` would misread these.
_OBSCURE = re.compile(r"\(\?[a-zA-Z0-9]*[x#]|\[\^?\]|\[:[^\]]+:\]")

MAX_CHARACTERS = 4096  # A longer pattern is not looked into.
LONG_TEXT = 20_000  # Characters.


def without_look_around(pattern: str) -> list[str]:
    """Patterns to be matched together in place of `pattern`. They may allow more than it does.

    A look-ahead at the very start becomes a pattern of its own. Any other is left out.
    """
    if len(pattern) > MAX_CHARACTERS:
        return [pattern]
    kept: list[str] = []
    inside: list[str] = []  # Of the look-around that is open.
    leading: list[str] = []
    depth, has_branches = 0, False
    opened_at: int | None = None
    for token in _TOKEN.findall(pattern):
        if opened_at is None and token in _LOOK_AROUNDS:
            opened_at, inside = depth, []
        depth += token.startswith("(") - (token == ")")
        has_branches |= token == "|" and not depth
        if opened_at is None:
            kept += [] if token in (r"\b", r"\B") else [token]
        elif depth > opened_at:
            inside.append(token)
        else:
            opened_at = None
            if kept == ["^"]:
                leading += _as_pattern(inside[0], "".join(inside[1:]))
    rest = "".join(kept)
    if pattern.startswith(_DECIMAL):
        rest = f"^(?:{rest[1:].replace('$', '')})$"
    return [rest] if has_branches else [rest, *leading]


def _as_pattern(opening: str, body: str) -> list[str]:
    if opening == "(?=":
        return [f"^(?:{body})"]
    if opening == "(?!" and (match := _NOT_ONLY.fullmatch(body)):
        return [f"[^{match[1]}]"]
    if opening == "(?!" and (match := _NOT_FIRST.fullmatch(body)):
        return [f"^(?:[^{match[1] or match[2]}]|$)"]
    return []


def may_spell_out(pattern: str) -> bool:
    """Whether `pattern` may come to a long text once its repeats are written out."""
    if len(pattern) > MAX_CHARACTERS or _OBSCURE.search(pattern):
        return True
    sizes, last = [0], 0  # Of each group that is open, and of what a repeat would apply to.
    for token in _TOKEN.findall(pattern):
        if token.startswith("("):
            sizes.append(last := 0)
            continue
        if token == ")" and len(sizes) > 1:
            last = sizes.pop()
        elif token == "+" or (token.startswith("{") and len(token) > 1):
            # `a{2,}` is written out as `aaa*`.
            least, is_open, _ = ("1," if token == "+" else token[1:-1]).partition(",")
            sizes[-1] -= last
            last *= max(int(least) + bool(is_open), 1)
        else:
            last = 1
        sizes[-1] += last
    return sum(sizes) > LONG_TEXT
