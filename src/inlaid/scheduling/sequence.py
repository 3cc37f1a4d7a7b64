"""A request as the scheduler sees it: tokens known, drafted and computed."""

import hashlib
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from inlaid.drafts import Drafter
from inlaid.models import Pooling
from inlaid.ops.paging import PAGE_TOKENS
from inlaid.prompt import Prompt


class Sequence:
    """Prefill, a prefix hit, decode and recovery from preemption all bring `computed` closer to
    the number of `token_ids`."""

    def __init__(self, prompt: Prompt, pooling: Pooling | None = None) -> None:
        """With `pooling`, the sequence generates nothing: its prompt's rows become a vector."""
        self.prompt = prompt
        self.pooling = pooling
        # Shared by the sequences of one call, such as its `n` answers. Owners share the engine.
        self.owner = object()
        self.arrival = 0  # Its number in the order in which the scheduler got its sequences.
        self.token_ids = list(prompt.token_ids)
        self.computed = 0
        self.drafter: Drafter | None = None
        self.draft: list[int] = []  # During a step, the guesses that follow `token_ids` in it.
        self.pages: list[int] = []
        self.window_pages: dict[int, int] = {}  # By their index among its pages.
        self.slot: int | None = None  # With any recurrent state after its computed tokens.
        self.next_slots: dict[int, int] = {}  # What its step fills, by the tokens up to there.
        self.fork = 0  # The most tokens for which cached pages were found.
        self.answer_key = b""  # Of the latest snapshot in its answer.
        self.cached_tokens = 0
        self.publishes = True  # Whether its pages are worth keeping in the prefix cache.
        self.gathers = False  # Whether it waits for its owner's prompts, to decode beside them.
        self.preempted = False
        self._keys: list[bytes] = []
        positions = prompt.positions
        self._offset = 0 if positions is None else int(positions.max()) + 1 - len(positions)

    @property
    def remaining(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.prompt.token_ids)

    @property
    def pools_all(self) -> bool:
        """Whether its result needs every row from `prompt.pool_from` on, and not just the last."""
        return self.pooling not in (None, "last")

    def positions(self, start: int, end: int) -> NDArray[np.int64]:
        """`[end - start, axes]`, or a single column where all axes agree."""
        counted = np.arange(start + self._offset, end + self._offset)[:, None]
        given = self.prompt.positions
        if given is None or start >= len(given):
            return counted
        inside = given[start:end]
        return np.concatenate([inside, counted[len(inside) :].repeat(given.shape[1], axis=1)])

    def page_key(self, page: int) -> bytes:
        """The prefix cache's key for a full page: a hash of all that its contents depend on."""
        while len(self._keys) <= page:
            start = len(self._keys) * PAGE_TOKENS
            end = start + PAGE_TOKENS
            key = hashlib.sha256(self._keys[-1] if self._keys else self.prompt.adapter.encode())
            key.update(array("q", self.token_ids[start:end]))
            for span in self.prompt.spans_in(start, end):
                key.update(span.digest + array("q", [span.start]).tobytes())
            if self.prompt.modalities is not None:
                key.update(self.prompt.modalities[start:end].tobytes().rstrip(b"\0"))
            self._keys.append(key.digest())
        return self._keys[page]


def positions_of(chunks: Iterable[tuple[Sequence, int, int]]) -> NDArray[np.int64]:
    """`Sequence.positions` for several runs of tokens, end to end."""
    columns = [sequence.positions(start, end) for sequence, start, end in chunks]
    if (axes := max(own.shape[1] for own in columns)) > 1:
        columns = [np.broadcast_to(own, (len(own), axes)) for own in columns]
    return np.concatenate(columns).astype(np.int64)
