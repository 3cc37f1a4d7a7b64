"""The engine's messages name its keywords. On the command line, they name the flags."""

import re
from collections.abc import Collection

# Quoted text is the user's, and so is a word within a path.
_WORD = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|(?<![\w./\\-])(?P<name>[a-z_]+)(?![\w./\\:-])""")
# A keyword without an underscore may be a plain English word, so it counts only beside these.
_BEFORE, _AFTER = ("raise ", "leave out "), (" must ", " cannot be ", "=")


def with_flags(message: str, flags: Collection[str]) -> str:
    """Spell a keyword such as `top_p` as `--top-p`, if that is one of the command's `flags`."""

    def spelled(word: re.Match[str]) -> str:
        name = word["name"] or ""
        flag, before = f"--{name.replace('_', '-')}", message[: word.start()]
        begins_clause = not before or before.endswith((": ", "; ", ", "))
        is_keyword = (
            "_" in name
            or before.endswith(_BEFORE)
            or (begins_clause and message.startswith(_AFTER, word.end()))
        )
        return flag if flag in flags and is_keyword else word[0]

    return _WORD.sub(spelled, message)
