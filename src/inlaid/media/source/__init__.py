"""Paths, URLs, bytes and file objects, each opened as a `Content` that decoders can read."""

from inlaid.media.source.content import Content, Reader
from inlaid.media.source.resolve import Source, fetch, is_encoded, name_of, opened

__all__ = ["Content", "Reader", "Source", "fetch", "is_encoded", "name_of", "opened"]
