"""The pages of the KV cache and the prefix cache: who holds each page, and which prefix it has."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is held by sequences, or idle with a prefix worth keeping, or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Longest idle first.
        self._blank: list[int] = []  # Used before, so their memory is already paid for.
        self._untouched = 0  # The first page that was never handed out.
        self._prefaulted = 0  # The first page that `to_prefault` has not yet given or passed.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def to_prefault(self, ahead: int) -> int | None:
        """One more of the next `ahead` pages that were never handed out. Each is given once."""
        page = max(self._prefaulted, self._untouched)
        if page >= min(self._untouched + ahead, self.size):
            return None
        self._prefaulted = page + 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Puts a page that is full and computed into the prefix cache."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def withdraw(self, key: bytes) -> None:
        """Takes a page out of the prefix cache, if it is there."""
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def trim(self, most_idle: int) -> None:
        while len(self._idle) > most_idle:
            self.withdraw(self._key_of[next(iter(self._idle))])

    def release(self, pages: Iterable[int]) -> None:
        """Pages released first are reused first."""
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
