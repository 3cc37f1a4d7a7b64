"""Hashes an item's bytes, so that a cache can recognise the item without decoding it."""

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace

from inlaid.media.items import Media
from inlaid.media.source import Content, is_encoded, opened
from inlaid.media.source.deferred import Deferred


@contextmanager
def open_hashed(item: Media) -> Iterator[tuple[Hashable, Media]]:
    """Yield a cache key for the item's bytes and options, and the item with its source open.

    The open source spares a second download. The key is None for pixels or samples.
    """
    options = tuple(getattr(item, field.name) for field in fields(item)[1:])
    if is_encoded(item.source):
        with opened(item.source, item.modality) as content:
            yield (item.modality, digest(content), options), replace(item, source=content)
    elif isinstance(item.source, Deferred):
        yield (item.modality, item.source.identity, options), item
    else:
        yield None, item


def digest(content: Content) -> bytes:
    hashed = hashlib.sha256()
    for chunk in content.chunks():
        hashed.update(chunk)
    return hashed.digest()
