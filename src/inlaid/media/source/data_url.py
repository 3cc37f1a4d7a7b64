"""Decodes a `data:` URL. Its media type is ignored, since formats are found from content."""

import base64
import re
import string
from urllib.parse import unquote_to_bytes

from inlaid.media.errors import input_error

# Sought before the first comma is, because browsers write `video/webm;codecs=vp8,opus;base64,`.
_BASE64_MARK = re.compile(r";\s*base64\s*,", re.IGNORECASE)
_LONGEST_HEADER = 1024
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_data_url(url: str, name: str) -> bytes:
    mark = _BASE64_MARK.search(url, 0, _LONGEST_HEADER)
    start = mark.end() if mark else url.find(",") + 1
    if not start:
        raise input_error(name, "has no comma", "write it as data:TYPE;base64,DATA")
    try:
        data = unquote_to_bytes(url[start:])
        if not mark:
            return data
        digits = data.translate(_FROM_URL_SAFE, string.whitespace.encode()).rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise input_error(name, "is not valid base64", "encode the whole file again") from error
