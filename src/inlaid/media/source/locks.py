"""Turns at an object with a cursor, such as a file, that several requests may share."""

from __future__ import annotations

import threading
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_table_lock = threading.Lock()


def lock_for(shared: object) -> threading.RLock:
    """The same lock for everyone who is using `shared`; it lives only while someone is."""
    with _table_lock:
        return _locks.setdefault(id(shared), threading.RLock())
