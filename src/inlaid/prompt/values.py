"""Text and nested values as JSON clients send them, made safe for the libraries that read them."""

import re
from collections.abc import Mapping

from inlaid import notices

MAX_NESTING = 100  # Of tools, arguments and template options.

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, such as the half of an emoji that was cut."""
    if found := _SURROGATE.search(text):
        notices.warn(
            f"the text holds {found[0]!a}, which is not valid Unicode and was read as U+FFFD; "
            "was a character cut in two, and is it UTF-8?"
        )
        return _SURROGATE.sub("\ufffd", text)
    return text


def nests_beyond(value: object, limit: int) -> bool:
    """Whether lists and mappings nest more than `limit` deep, as a cyclic value always does."""
    level = [value]
    for _ in range(limit + 1):
        holders = {id(v): v for v in level if isinstance(v, Mapping | list | tuple)}
        if not holders:
            return False
        level = [
            entry
            for holder in holders.values()
            for entry in (holder.values() if isinstance(holder, Mapping) else holder)
        ]
    return True
