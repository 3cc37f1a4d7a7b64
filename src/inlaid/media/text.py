"""Reads a text file that is given beside a question."""

import json
import mimetypes
import re

from inlaid.media import limits
from inlaid.media.errors import input_error
from inlaid.media.formats.signatures import is_foreign, is_recording
from inlaid.media.source import Content

_BINARY = re.compile("[\0-\x06\x0e-\x19]")  # Logs may hold bells, backspaces and escapes.
_MEDIA_TYPE = re.compile(r"image/|audio/|video/(?!mp2t)|application/pdf")  # .ts is also TypeScript.


def is_text(content: Content) -> bool:
    """Whether a file is text to ask about. A failed download is not: text under a media file's
    name, or a web page that is not named as one."""
    named = mimetypes.guess_type(content.name)[0] or ""
    if _MEDIA_TYPE.match(named) or (is_foreign(content) and named != "text/html"):
        return False
    head = content.read_at(0, 4096)
    encoding = json.detect_encoding(head)
    # A code page is no UTF-8, but it is text. `load_text` says what to do about it.
    start = head.decode(encoding, "ignore")
    is_garbled = not encoding.startswith("utf-8") and len(start.encode(encoding)) < len(head) - 4
    return not (_BINARY.search(start) or is_garbled or is_recording(content))


def load_text(content: Content) -> str:
    if content.size > limits.TEXT_BYTES:
        cause = f"is a text larger than the limit of {limits.TEXT_BYTES:,} bytes"
        raise input_error(content.name, cause, "split it")
    data = content.read_at(0, content.size)
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeError:
        raise input_error(content.name, "is not UTF-8 or UTF-16 text", "save it as UTF-8") from None
