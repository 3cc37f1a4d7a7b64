"""Recognises a file by its first bytes, to explain an error. It never chooses a decoder."""

import codecs
import re

from inlaid.errors import InputError, TextForMedia
from inlaid.media.errors import damaged, input_error
from inlaid.media.source import Content

_CONVERT_PICTURE = "convert it to PNG or JPEG"
_RECORDING = rb"RIFF....(WAVE|AVI )|....ftyp|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|ID3|fLaC|OggS|FLV"

# (pattern at the start of the file, what it is, remedy)
_FOREIGN = (
    (rb"%PDF", "a PDF", "pass it as a Document, or a file part"),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "PostScript", _CONVERT_PICTURE),
    (rb"8BPS", "a Photoshop document", _CONVERT_PICTURE),
    (rb"\xff\x0a|....JXL ", "a JPEG XL image", _CONVERT_PICTURE),
    (rb"\x76\x2f\x31\x01", "an OpenEXR image", _CONVERT_PICTURE),
    (rb"PK\x03\x04", "a ZIP archive or an office document", "export it as a PDF, or unpack it"),
    (rb"\x1f\x8b", "gzip-compressed", "decompress it"),
    (rb"#EXTM3U|ffconcat|<\?xml.*<MPD", "a playlist", "pass the media file itself"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "link to the media file itself"),
    (rb"\s*(<[?!].*)?<svg", "an SVG drawing", _CONVERT_PICTURE),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the file with `git lfs pull`"),
)


def is_recording(content: Content) -> bool:
    """Whether a file begins as the common audio and video containers do."""
    return re.match(_RECORDING, content.read_at(0, 16), re.DOTALL) is not None


def is_foreign(content: Content) -> bool:
    """Whether a file is of a known format that is not media, though it may hold some."""
    head = content.read_at(0, 1024)
    return any(re.match(pattern, head, re.DOTALL) for pattern, _, _ in _FOREIGN)


def unreadable(content: Content, wanted: str, evidence: str | None = None) -> InputError:
    """The error for a file that no decoder opened. `evidence` is the expected decoder's error."""
    head = content.read_at(0, 1024)
    for pattern, kind, remedy in _FOREIGN:
        if re.match(pattern, head, re.DOTALL):
            error = input_error(content.name, f"is {kind}, not {wanted}", remedy)
            return TextForMedia(*error.args) if kind == "a PDF" else error
    if _is_text(head):
        remedy = "pass text as part of the prompt"
        error = input_error(content.name, f"is a text file, not {wanted}", remedy)
        return TextForMedia(*error.args)
    if evidence:
        return damaged(content.name, evidence)
    remedy = "convert it to a common one, such as PNG, WAV or MP4"
    return input_error(content.name, f"is not {wanted} in a supported format", remedy)


def _is_text(head: bytes) -> bool:
    encoding = "utf-16" if head[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)  # may end inside a character
    except UnicodeError:
        return False
    return bool(text) and all(c.isprintable() or c.isspace() for c in text)
