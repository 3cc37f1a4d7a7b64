"""How a response says what of its input was left out or changed."""

import json
from collections.abc import Iterable

WARNINGS_HEADER = "X-Inlaid-Warnings"
HEADER_CHARACTERS = 3000  # A proxy's buffer may hold only 4 kB of headers.


def warnings_field(lines: Iterable[str]) -> dict[str, list[str]]:
    """The `warnings` field of a JSON response, with each line once. Empty if there is none."""
    unique = list(dict.fromkeys(lines))
    return {"warnings": unique} if unique else {}


def warnings_header(lines: list[str]) -> dict[str, str]:
    """The header for a response that is not JSON: a list in ASCII, which says if it was cut."""
    kept = list(lines)
    while True:
        left_out = len(lines) - len(kept)
        value = json.dumps(kept + [f"and {left_out} more; ask for json"] * bool(left_out))
        if len(value) <= HEADER_CHARACTERS:
            return {WARNINGS_HEADER: value} if lines else {}
        del kept[len(kept) // 2 :]
