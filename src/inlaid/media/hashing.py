"""Hashes an item's bytes, so that a cache can recognise the item without decoding it."""

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace

from inlaid.media.items import Media
from inlaid.media.source import is_encoded, opened


@contextmanager
def open_hashed(item: Media) -> Iterator[tuple[Hashable, Media]]:
    """Yield a cache key for the item's bytes and options, and the item with its source open.

    The open source spares a second download. The key is None for pixels or samples.
    """
    if not is_encoded(item.source):
        yield None, item
        return
    with opened(item.source, item.modality) as content:
        hashed = hashlib.sha256()
        for chunk in content.chunks():
            hashed.update(chunk)
        options = tuple(getattr(item, field.name) for field in fields(item)[1:])
        yield (item.modality, hashed.digest(), options), replace(item, source=content)
