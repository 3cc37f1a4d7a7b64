"""Knowing an item by its bytes, before it is decoded."""

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace

from inlaid import cancellation
from inlaid.media.items import Media
from inlaid.media.source import is_encoded, opened

_CHUNK_BYTES = 1 << 20


@contextmanager
def open_hashed(item: Media) -> Iterator[tuple[Hashable, Media]]:
    """A key for the item's content and options, and the item with its source held open, so that
    a URL is fetched once. The key is None for pixels or samples, which need no decoding."""
    if not is_encoded(item.source):
        yield None, item
        return
    with opened(item.source, item.modality) as content:
        hashed = hashlib.sha256()
        for offset in range(0, content.size, _CHUNK_BYTES):
            cancellation.check()
            hashed.update(content.read_at(offset, _CHUNK_BYTES))
        options = tuple(getattr(item, field.name) for field in fields(item)[1:])
        yield (item.modality, hashed.digest(), options), replace(item, source=content)
