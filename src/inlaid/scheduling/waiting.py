"""The sequences that wait for a slot, in one queue for each owner."""

from collections import OrderedDict, deque

from inlaid.scheduling.sequence import Sequence


class WaitingQueue:
    """Owners take turns, so one that has many sequences does not hold up the next."""

    def __init__(self) -> None:
        self._queues: OrderedDict[object, deque[Sequence]] = OrderedDict()  # Next in turn first.
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def heads(self) -> list[Sequence]:
        """Each owner's next sequence, in the order of their turns."""
        return [queue[0] for queue in self._queues.values()]

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.owner, deque()).append(sequence)
        self._count += 1

    def appendleft(self, sequence: Sequence) -> None:
        """Puts a preempted sequence first, and makes its owner next in turn."""
        self._queues.setdefault(sequence.owner, deque()).appendleft(sequence)
        self._queues.move_to_end(sequence.owner, last=False)
        self._count += 1

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out. Its owner has had its turn, and goes to the back."""
        queue = self._queues.pop(sequence.owner)
        queue.remove(sequence)
        if queue:
            self._queues[sequence.owner] = queue
        self._count -= 1
