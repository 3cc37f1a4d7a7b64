"""Locks for a caller's file or image, which several requests may read at once."""

from __future__ import annotations

import threading
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_table_lock = threading.Lock()


def lock_for(shared: object) -> threading.RLock:
    """The one lock of the object `shared`. The lock exists only while it is in use."""
    with _table_lock:
        return _locks.setdefault(id(shared), threading.RLock())
