"""How a response says what of its input was left out or changed."""

import json
from collections.abc import Iterable

WARNINGS_HEADER = "X-Inlaid-Warnings"
HEADER_CHARACTERS = 3000  # A proxy's buffer may hold only 4 kB of headers.


def warnings_field(lines: Iterable[str]) -> dict[str, list[str]]:
    """For the top of a JSON response: each line once, and no field if there is none."""
    unique = list(dict.fromkeys(lines))
    return {"warnings": unique} if unique else {}


def warnings_header(lines: list[str]) -> dict[str, str]:
    """For any other response: a JSON list in ASCII, which says so if it had to be cut."""
    kept = list(lines)
    while True:
        left_out = len(lines) - len(kept)
        value = json.dumps(kept + [f"and {left_out} more; ask for json"] * bool(left_out))
        if len(value) <= HEADER_CHARACTERS:
            return {WARNINGS_HEADER: value} if lines else {}
        del kept[len(kept) // 2 :]
