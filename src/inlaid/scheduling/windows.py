"""Pages that a sequence holds only while they are near its end.

They hold all state that has a window: a sliding window's keys, a convolution's inputs. A page that
falls out of the window is released, but stays in the prefix cache until its room is needed.
"""

from inlaid.ops.paging import PAGE_TOKENS, pages_for
from inlaid.scheduling.pages import PagePool
from inlaid.scheduling.sequence import Sequence


class Windows:
    """The pool of such pages. With a `window` of 0 it is empty, and its methods do nothing."""

    def __init__(self, window: int, sequences: int, step_tokens: int) -> None:
        self._window = window
        self.pool = PagePool(self.pages_needed(window, sequences, step_tokens))

    @staticmethod
    def pages_needed(window: int, sequences: int, step_tokens: int) -> int:
        """Enough pages never to run out. A window and a chunk may each straddle a page."""
        return sequences * (pages_for(window) + 2) + pages_for(step_tokens) if window else 0

    def cover(self, sequence: Sequence, end: int) -> None:
        """Gives the sequence pages for the tokens up to `end`."""
        for place in range(sequence.computed // PAGE_TOKENS, pages_for(end) if self._window else 0):
            if place not in sequence.window_pages:
                sequence.window_pages[place] = self.pool.allocate()

    def advance(self, sequence: Sequence, start: int) -> None:
        """Publishes the pages filled since token `start`, and releases those out of the window."""
        current = sequence.computed // PAGE_TOKENS
        for place, page in list(sequence.window_pages.items()):
            if start // PAGE_TOKENS <= place < current:
                self.pool.publish(page, sequence.page_key(place))
            if place < self._behind(current).start:
                self.pool.release([sequence.window_pages.pop(place)])

    def resumable(self, sequence: Sequence, most: int) -> int:
        """How many of its next `most` pages a sequence can skip, and still find its window."""
        current = sequence.computed // PAGE_TOKENS
        target = current + most
        while target > current:
            gaps = [place for place in self._behind(target) if self._find(sequence, place) is None]
            if not gaps:
                break
            target = gaps[0]
        return max(0, target - current)

    def resume(self, sequence: Sequence, target: int) -> None:
        """Take up the window of page `target`, before a skip that `resumable` allowed."""
        pages = {}
        for place in self._behind(target):
            page = self._find(sequence, place)
            assert page is not None
            pages[place] = page
            self.pool.share(page)
        self.forget_from(sequence, 0)
        sequence.window_pages = pages

    def forget_from(self, sequence: Sequence, first: int) -> None:
        places = [place for place in sequence.window_pages if place >= first]
        self.pool.release([sequence.window_pages.pop(place) for place in places])

    def _behind(self, place: int) -> range:
        """The pages that the first token of page `place` looks back on."""
        return range(max(0, place - pages_for(self._window)), place)

    def _find(self, sequence: Sequence, place: int) -> int | None:
        if place < sequence.computed // PAGE_TOKENS and place in sequence.window_pages:
            return sequence.window_pages[place]
        return self.pool.find(sequence.page_key(place))


def window_table(sequence: Sequence, end: int) -> list[int]:
    """The sequence's page table. Page 0 stands in for pages out of the window, which go unread."""
    table = [0] * pages_for(end)
    for place, page in sequence.window_pages.items():
        table[place] = page
    return table
