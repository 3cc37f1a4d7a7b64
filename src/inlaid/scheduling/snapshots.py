"""Slots for recurrent state, which is too large to keep for each page and cannot be rewound.

A slot is written once. A step reads the slot with the state after a sequence's computed tokens, and
fills new ones: after its last token, after each token that a draft could be cut back to, and at the
few page ends that are worth a snapshot. Those enter the prefix cache.
"""

from inlaid.ops.paging import PAGE_TOKENS
from inlaid.scheduling.pages import PagePool
from inlaid.scheduling.sequence import Sequence

MOST_CACHED = 16
INTERVAL_TOKENS = 2048  # Bounds what a prompt that parts from an earlier one computes again.
# A template may write an answer's opening in another way once it is history, as without thinking.
UNSETTLED_TOKENS = 8


class Snapshots:
    """The pool of slots. For 0 `sequences` it is empty, and its methods do nothing."""

    def __init__(self, sequences: int) -> None:
        self.pool = PagePool(self.slots_needed(sequences))

    @staticmethod
    def slots_needed(sequences: int) -> int:
        """Each sequence reads one and writes one. Snapshots and drafts take what is left."""
        return 2 * sequences + 2 if sequences else 0

    def cover(self, sequence: Sequence, *ends: int) -> None:
        """Gives the sequence's next step a slot for its state after each count of tokens."""
        for end in ends if self.pool.size else ():
            if end not in sequence.next_slots and self.pool.available:
                sequence.next_slots[end] = self.pool.allocate()

    def add_snapshots(self, sequence: Sequence, end: int) -> None:
        """For a step to token `end`, once every sequence in it has been covered."""
        if self.pool.size and sequence.computed + 1 < end:
            inside = (n for n in _worth_keeping(sequence) if sequence.computed < n < end)
            self.cover(sequence, *(n for n in inside if self._find(sequence, n) is None))

    def longest_draft(self, wanted: int) -> int:
        """A drafted token takes a slot, but not one that holds a snapshot."""
        return min(wanted, self.pool.available - self.pool.idle) if self.pool.size else wanted

    def advance(self, sequence: Sequence, publishes: bool) -> None:
        """Moves on to the slot at the sequence's computed tokens."""
        for end in sorted(n for n in sequence.next_slots if n <= sequence.computed):
            self._hold(sequence, slot := sequence.next_slots.pop(end))
            if not publishes or end % PAGE_TOKENS:
                continue
            key = sequence.page_key(end // PAGE_TOKENS - 1)
            if end > len(sequence.prompt.token_ids):  # Only an answer's latest is kept.
                self.pool.withdraw(sequence.answer_key)
                self.pool.publish(slot, key)
                sequence.answer_key = key
            elif end in _worth_keeping(sequence):
                self.pool.publish(slot, key)
        self.pool.trim(MOST_CACHED)

    def resumable(self, sequence: Sequence, most: int) -> int:
        """How many of its next `most` pages a sequence can skip, and find a snapshot there."""
        if not (self.pool.size and most):
            return most
        start = sequence.computed - sequence.computed % PAGE_TOKENS
        sequence.fork = max(sequence.fork, start + most * PAGE_TOKENS)
        counts = range(most, 0, -1)
        found = (n for n in counts if self._find(sequence, start + n * PAGE_TOKENS) is not None)
        return next(found, 0)

    def resume(self, sequence: Sequence, target: int) -> None:
        """Takes up the snapshot before page `target`, for a skip that `resumable` allowed."""
        if (slot := self._find(sequence, target * PAGE_TOKENS)) is not None:
            self.pool.share(slot)
            self._hold(sequence, slot)

    def rewind(self, sequence: Sequence) -> None:
        """Frees the slots past the sequence's computed tokens, or all if there are none."""
        self.pool.release(sequence.next_slots.values())
        sequence.next_slots.clear()
        if not sequence.computed:
            self._hold(sequence, None)

    def _hold(self, sequence: Sequence, slot: int | None) -> None:
        self.pool.release([] if sequence.slot is None else [sequence.slot])
        sequence.slot = slot

    def _find(self, sequence: Sequence, end: int) -> int | None:
        return self.pool.find(sequence.page_key(end // PAGE_TOKENS - 1))


def _worth_keeping(sequence: Sequence) -> list[int]:
    """The page ends in a prompt at which a later one may part from it, the likeliest first: at a
    next turn, at another question on the same media, and where this one parted from an earlier."""
    prompt, length = sequence.prompt, len(sequence.prompt.token_ids)
    ends = [length - UNSETTLED_TOKENS, *(span.end for span in prompt.spans[-1:]), sequence.fork]
    ends += range(INTERVAL_TOKENS, length, INTERVAL_TOKENS)
    return [end - end % PAGE_TOKENS for end in ends]
