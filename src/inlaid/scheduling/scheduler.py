"""Decides what each step computes. A plan is plain data."""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from itertools import count
from typing import NamedTuple

from inlaid.ops.paging import PAGE_TOKENS, pages_for
from inlaid.prompt import ROWS, Span
from inlaid.scheduling.pages import PagePool
from inlaid.scheduling.sequence import Sequence
from inlaid.scheduling.snapshots import Snapshots
from inlaid.scheduling.speculation import HeadCost, RowCost, choose_drafts
from inlaid.scheduling.waiting import WaitingQueue
from inlaid.scheduling.windows import Windows

STEP_TOKENS = 512
MAX_RUNNING = 64
# While other owners run, a step decodes at most this many sequences of each. An owner with more
# running sequences than this counts as large.
SHARED_DECODES = 16


class Chunk(NamedTuple):
    """The tokens of one sequence that one step computes, with its draft if it has one."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        """Whether it yields the sequence's next token."""
        return self.end >= len(self.sequence.token_ids)

    @property
    def is_decode(self) -> bool:
        """Whether it is only the newest generated token, and any draft."""
        sequence = self.sequence
        return self.start == len(sequence.token_ids) - 1 >= len(sequence.prompt.token_ids)


class Plan(NamedTuple):
    chunks: list[Chunk]
    encode: Span | None  # The span whose encoder runs after the chunks.


class Scheduler:
    def __init__(
        self,
        pages: int,
        step_tokens: int = STEP_TOKENS,
        max_running: int = MAX_RUNNING,
        window: int = 0,
        causal: bool = True,
        rewind_unit: int = PAGE_TOKENS,
        is_recurrent: bool = False,
        two_way_tokens: int = 0,
    ) -> None:
        """Unless `causal`, a prompt is neither split nor begun from cached pages. The next three
        come from the state that the model's layers keep. A step may have `two_way_tokens` more,
        which is the length of the longest span that is seen both ways."""
        self._rewind_unit = rewind_unit
        self.causal = causal
        self.pool = PagePool(pages)
        self.step_tokens = step_tokens
        self.max_running = min(max_running, step_tokens)
        self.windows = Windows(window, self.max_running, step_tokens + two_way_tokens)
        self.snapshots = Snapshots(self.max_running * is_recurrent)
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self.row_cost, self.head_cost = RowCost(), HeadCost()
        self._slots: Counter[object] = Counter()  # How many of `running` each owner has.
        self._arrivals = count()
        self._encoding: Span | None = None
        self._oldest_encodes_next = True

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self, encoded: Container[bytes]) -> Plan:
        """`encoded` holds the digests of the spans whose rows are at hand."""
        self._grow_running()
        self._admit_waiting()
        ready, blocked = [], {}
        for sequence in self.running:
            self._reuse_prefix(sequence)
            missing = [span for span in self.upcoming(sequence) if span.digest not in encoded]
            if missing:
                blocked[sequence] = missing[0]
            else:
                ready.append(sequence)
        prompting = {s.owner for s in self.running if s.remaining > 1}
        ready = [s for s in ready if not (s.gathers and s.remaining == 1 and s.owner in prompting)]
        chunks = self._divide_step(ready) if self.causal else self._fill_step(ready)
        for sequence, _, end in chunks:
            self.windows.cover(sequence, end)
            self.snapshots.cover(sequence, end)
        for sequence, _, end in chunks:
            if self._publishes(sequence):
                self.snapshots.add_snapshots(sequence, end)
        return Plan(chunks, self._choose_span(blocked))

    def add_drafts(self, decodes: list[Chunk]) -> list[Chunk]:
        """Lengthens the chunks of a decode step by the drafts that are worth their rows."""
        guesses = [s.drafter.guesses() if s.drafter else iter(()) for s, _, _ in decodes]
        most_rows = min(MAX_RUNNING, self.step_tokens)
        drafts = choose_drafts(guesses, self.row_cost.ratio, most_rows, self._rewind_unit // 2)
        return [
            self._lengthen(chunk, draft) if draft else chunk
            for chunk, draft in zip(decodes, drafts, strict=True)
        ]

    def plan_guesses(self, chunks: list[Chunk]) -> tuple[list[Sequence], int]:
        """After the step of `chunks`: for whom a draft head is worth running, and how often."""
        if any(sequence.remaining > 1 for sequence in self.running):
            return [], 0  # A step with a prompt in it holds no drafts.
        advanced = [sequence for sequence, start, _ in chunks if sequence.computed > start]
        heads = {s: s.drafter.head for s in advanced if s.drafter and s.drafter.wants_head}
        depth = self.head_cost.depth([*heads.values()], len(self.running), self.row_cost.ratio)
        # Each guess after the first caches a row, in a page that the sequence must hold.
        depth = min([depth, *(1 + len(s.pages) * PAGE_TOKENS - s.computed for s in heads)])
        return list(heads) if depth else [], depth

    def advance(self, chunk: Chunk) -> None:
        """Note that a chunk has been computed. It holds no token that may yet be rejected."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        if self._publishes(sequence):
            for index in range(chunk.start // PAGE_TOKENS, chunk.end // PAGE_TOKENS):
                self.pool.publish(sequence.pages[index], sequence.page_key(index))
        self.windows.advance(sequence, chunk.start)
        self.snapshots.advance(sequence, self._publishes(sequence))

    def preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        sequence.preempted = True
        self.preemptions += 1
        self.waiting.appendleft(sequence)

    def rewind(self, sequence: Sequence) -> None:
        """Undoes the rows after `computed`, of a step that failed midway or of a rejected draft.
        The layers' state may require going further back."""
        sequence.draft = []
        kept = sequence.computed if self._can_resume(sequence) else 0
        sequence.computed = kept - kept % self._rewind_unit
        self.windows.forget_from(sequence, sequence.computed // PAGE_TOKENS + 1)
        self.snapshots.rewind(sequence)

    def upcoming(self, sequence: Sequence) -> list[Span]:
        """The spans that must be encoded before the sequence's next chunk can run."""
        if sequence.computed >= len(sequence.prompt.token_ids):
            return []
        reach = self.step_tokens if self.causal else sequence.remaining
        spans = sequence.prompt.spans_in(sequence.computed, sequence.computed + reach)
        return [span for span in spans if span.modality != ROWS]

    def _lengthen(self, chunk: Chunk, draft: list[int]) -> Chunk:
        """A draft takes a page only where nobody could be preempted for it."""
        sequence, start, end = chunk
        draft = draft[: self.snapshots.longest_draft(len(draft))]
        lacks_page = len(sequence.pages) < pages_for(end + len(draft))
        if lacks_page and self.pool.available > len(self.running):
            sequence.pages.append(self.pool.allocate())
        sequence.draft = draft[: len(sequence.pages) * PAGE_TOKENS - end]
        self.snapshots.cover(sequence, *range(end + 1, end + len(sequence.draft) + 1))
        self.windows.cover(sequence, end := end + len(sequence.draft))
        return Chunk(sequence, start, end)

    def _publishes(self, sequence: Sequence) -> bool:
        return sequence.publishes and self._can_resume(sequence)

    def _can_resume(self, sequence: Sequence) -> bool:
        """Whether it can go on from any token that it has computed. A mean needs every row."""
        return self.causal and not sequence.pools_all

    def _grow_running(self) -> None:
        """Give each sequence room for its newest token, by preempting others if need be."""
        for sequence in list(self.running):
            # One that has been preempted has no pages.
            while 0 < len(sequence.pages) < pages_for(len(sequence.token_ids)):
                if self.pool.available:
                    sequence.pages.append(self.pool.allocate())
                else:
                    self.preempt(self._victim())

    def _victim(self) -> Sequence:
        """The youngest sequence of the owner that has the most. So the oldest always finishes."""
        return max(reversed(self.running), key=lambda sequence: self._slots[sequence.owner])

    def _admit_waiting(self) -> None:
        """The owner with the fewest slots goes first, and takes room from one with more."""
        while self.waiting:
            first, *others = sorted(self.waiting.heads(), key=lambda s: self._slots[s.owner])
            if self._admit(first):
                continue
            if max(self._slots.values(), default=0) > self._slots[first.owner] + 1:
                self.preempt(self._victim())
                continue
            # New owners whose prompts fit may pass `first`, until all older sequences have ended.
            if any(sequence.arrival < first.arrival for sequence in self.running):
                for sequence in others:
                    if not self._slots[sequence.owner] and not sequence.preempted:
                        self._admit(sequence)
            return

    def _admit(self, sequence: Sequence) -> bool:
        """A sequence gets the pages of its whole prompt at once, so no encode is done in vain."""
        if len(self.running) >= self.max_running:
            return False
        found = self._cached_pages(sequence)
        total = pages_for(len(sequence.token_ids))
        needed = total - sum(map(self.pool.is_held, found))
        # With a page to spare for each other sequence, the newcomer is not preempted at once.
        if needed + len(self.running) > self.pool.available:
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._slots[sequence.owner] += 1
        self._reuse_prefix(sequence)
        sequence.pages += [self.pool.allocate() for _ in range(total - len(found))]
        return True

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        """The next pages that need not be computed. The last token always is, for its logits."""
        if not self.causal:
            return []
        found, first = [], sequence.computed
        end = sequence.prompt.pool_from if sequence.pools_all else len(sequence.token_ids) - 1
        for index in range(first // PAGE_TOKENS, end // PAGE_TOKENS):
            if (page := self.pool.find(sequence.page_key(index))) is None:
                break
            found.append(page)
        while True:  # Until the last page has both its window and its snapshot.
            most = self.snapshots.resumable(sequence, self.windows.resumable(sequence, len(found)))
            if most == len(found):
                return found
            del found[most:]

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Skips cached pages. At every step, so that equal prompts that arrive together share."""
        if not (found := self._cached_pages(sequence)):
            return
        first = sequence.computed // PAGE_TOKENS
        end = first + len(found)
        for page in found:
            self.pool.share(page)
        self.pool.release(sequence.pages[first:end])
        sequence.pages[first:end] = found
        if not sequence.preempted:
            sequence.cached_tokens += end * PAGE_TOKENS - sequence.computed
        self.windows.resume(sequence, end)
        self.snapshots.resume(sequence, end)
        sequence.computed = end * PAGE_TOKENS

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._slots[sequence.owner] -= 1
        if not self._slots[sequence.owner]:
            del self._slots[sequence.owner]
        self.pool.release(reversed(sequence.pages))  # Tail first, so the prefix survives longest.
        self.windows.forget_from(sequence, 0)
        sequence.pages, sequence.computed = [], 0
        self.snapshots.rewind(sequence)

    def _divide_step(self, ready: list[Sequence]) -> list[Chunk]:
        """Decodes get their tokens first. The oldest prompt gets half of the rest, so that none
        starves. Then come the shortest prompts, so that none waits behind a long one."""
        grants = dict.fromkeys(self._choose_decodes([s for s in ready if s.remaining == 1]), 1)
        prompts = [sequence for sequence in ready if sequence.remaining > 1]
        # A decoding sequence waits for the whole step, so a step with decodes is half as long. One
        # prompt gets only half of that, since the tokens of a long prompt cost more.
        left = min(self.step_tokens - len(grants), self.step_tokens // (2 if grants else 1))
        half = (left + 1) // 2
        each = half if grants else left
        claims = [(oldest, half) for oldest in prompts[:1]]
        claims += [(sequence, each) for sequence in self._choose_prompts(prompts)]
        for sequence, most in claims:
            granted = grants.get(sequence, 0)
            if more := min(most - granted, left, sequence.remaining - granted):
                grants[sequence] = granted + more
                left -= more
        return _with_whole_spans(Chunk(s, s.computed, s.computed + n) for s, n in grants.items())

    def _choose_decodes(self, decoding: list[Sequence]) -> list[Sequence]:
        """Of a large owner's sequences, only those that have generated least are decoded."""
        if len(self._slots) < 2 or max(self._slots.values()) <= SHARED_DECODES:
            return decoding
        ranks = _ranks(decoding, key=lambda sequence: sequence.generated)
        return [sequence for sequence in decoding if ranks[sequence] < SHARED_DECODES]

    def _choose_prompts(self, prompts: list[Sequence]) -> list[Sequence]:
        """Each owner's shortest prompt, then each one's second shortest, and so on.

        While a small owner has a prompt, a large one adds only one, which keeps the step short.
        """
        small = {s.owner for s in prompts if self._slots[s.owner] <= SHARED_DECODES}
        ranks = _ranks(prompts, key=lambda sequence: sequence.remaining)
        chosen = [s for s in ranks if not small or s.owner in small or ranks[s] == 0]
        return sorted(chosen, key=ranks.__getitem__)

    def _fill_step(self, ready: list[Sequence]) -> list[Chunk]:
        """Whole prompts: the oldest, however long it is, and the shortest that fit beside it."""
        chunks: list[Chunk] = []
        left = self.step_tokens
        for sequence in ready[:1] + self._choose_prompts(ready[1:]):
            if not chunks or sequence.remaining <= left:
                chunks.append(Chunk(sequence, 0, sequence.remaining))
                left -= sequence.remaining
        return chunks

    def _choose_span(self, blocked: dict[Sequence, Span]) -> Span | None:
        """The encode that was begun is finished first. Then the oldest prompt takes turns with the
        shortest prompt of the smallest owner, so that neither starves nor waits long."""
        begun = self._encoding
        if begun and any(span.digest == begun.digest for span in blocked.values()):
            return begun
        self._encoding = None
        if blocked:
            oldest = next(iter(blocked))
            shortest = min(blocked, key=lambda s: (self._slots[s.owner], s.remaining))
            self._encoding = blocked[oldest if self._oldest_encodes_next else shortest]
            self._oldest_encodes_next = not self._oldest_encodes_next
        return self._encoding


def _with_whole_spans(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Moves each end that lies inside a two-way span: the first to the span's end, and any others
    to its start, so that a step grows by one span at most."""
    kept, may_grow = [], True
    for sequence, start, end in chunks:
        for span in sequence.prompt.spans_in(end - 1, end):
            if span.is_two_way and end < span.end:
                end, may_grow = span.end if may_grow else span.start, False
        if start < end:
            kept.append(Chunk(sequence, start, end))
    return kept


def _ranks(sequences: list[Sequence], key: Callable[[Sequence], int]) -> dict[Sequence, int]:
    """Sorted by `key`, each with its place among the sequences of its owner, from 0."""
    ranks, seen = {}, Counter[object]()
    for sequence in sorted(sequences, key=key):
        ranks[sequence] = seen[sequence.owner]
        seen[sequence.owner] += 1
    return ranks
