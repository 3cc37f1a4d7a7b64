"""Runs a decoder's draft head after each step, once the step's tokens have been sampled.

The head's row at a position depends on the next token, which a page's key does not cover. So the
last row of a reused prefix may be of another prompt. That can only make a guess worse.
"""

from collections import abc
from math import ceil

import numpy as np

from inlaid.execution.executor import Step
from inlaid.layers.decoder import BareDecoder, Batch, Decoder
from inlaid.layers.draft_head import DraftHead
from inlaid.ops import Buffer, ExactRows
from inlaid.scheduling.scheduler import STEP_TOKENS, Chunk
from inlaid.scheduling.sequence import Sequence, positions_of

# The chunks of one pass, each with its sequence's pages.
Pages = abc.Mapping[Chunk, abc.Sequence[int]]

# Most of a guess's time goes to the vocabulary, and BPE numbers the commonest tokens first. So only
# the first part is scored, unless an answer's recent tokens often lie beyond it.
COMMON_PART = 0.25
RECENT_TOKENS, MOST_UNCOMMON = 32, 0.15


class DraftRunner:
    def __init__(self, decoder: Decoder, head: DraftHead, pages: int) -> None:
        self._decoder, self._head, self._ops = decoder, head, decoder.ops
        assert decoder.head
        self._all = decoder.head, decoder.exact_head
        count, exact = ceil(COMMON_PART * decoder.choices), decoder.exact_head
        exact = exact and ExactRows(exact.table[:count], exact.scale)
        self._common = self._ops.first_outputs(decoder.head, count), exact
        self._cache = head.layer.new_cache(pages, 0)
        self._metadata = self._ops.new_metadata()
        # One buffer serves every step, since a replay writes where its recording did.
        config = decoder.config
        self._states = self._ops.empty(STEP_TOKENS + config.two_way_tokens, config.width)
        self._last: tuple[Step, list[Chunk]] | None = None

    @classmethod
    def of(cls, decoder: BareDecoder, pages: int) -> "DraftRunner | None":
        if isinstance(decoder, Decoder) and decoder.draft_head:
            return cls(decoder, decoder.draft_head, pages)
        return None

    def expect(self, step: Step, chunks: list[Chunk]) -> Buffer:
        """Notes a step that is about to run, and returns the buffer for its `states`."""
        self._last = step, chunks
        return self._states[: len(step.rows)]

    def guess(self, wanted: abc.Container[Sequence], depth: int) -> dict[Sequence, list[int]]:
        """Caches the last step's rows, and guesses `depth` tokens for each sequence in `wanted`."""
        last, self._last = self._last, None
        if not last or not (caught_up := self._catch_up(*last, wanted)):
            return {}
        (chunks, x), ops = caught_up, self._ops
        is_common = all(self._is_common(chunk.sequence) for chunk in chunks)
        vocabulary, exact = self._common if is_common else self._all
        rounds: list[list[int]] = []
        for _ in range(depth):
            if rounds:  # The head's own state now stands in for the decoder's.
                chunks = [Chunk(sequence, end, end + 1) for sequence, _, end in chunks]
                pages = {chunk: chunk.sequence.pages for chunk in chunks}
                x = self._run(pages, ops.norm(x, self._head.norm), self._embed(rounds[-1]), None)
            logits = ops.logits(x, vocabulary, self._head.norm, exact)
            rounds.append(ops.download(logits).argmax(axis=1).tolist())
        return {chunk.sequence: [own[i] for own in rounds] for i, chunk in enumerate(chunks)}

    def _is_common(self, sequence: Sequence) -> bool:
        tokens = sequence.token_ids
        recent = tokens[len(tokens) - min(sequence.generated, RECENT_TOKENS) :]
        uncommon = sum(token >= self._common[0].outputs for token in recent)
        return uncommon <= MOST_UNCOMMON * len(recent)

    def _catch_up(
        self, step: Step, chunks: list[Chunk], wanted: abc.Container[Sequence]
    ) -> tuple[list[Chunk], Buffer] | None:
        """Runs the head on each row whose token stands and has a known successor. Returns the
        chunks that are `wanted`, and their last rows."""
        pages = {}
        rows: list[int] = []
        first = 0
        # The step still lists the pages of a sequence that has ended, which others may reuse.
        for (sequence, start, end), own in zip(chunks, step.places.pages, strict=True):
            if (count := min(end, len(sequence.token_ids) - 1) - start) > 0:
                pages[Chunk(sequence, start, start + count)] = own
                rows += range(first, first + count)
            first += end - start
        if not pages:
            return None

        # A successor's embedding is the step's next row, with media inlaid, but at a chunk's end.
        ops, kept = self._ops, np.array(rows, np.int64)
        lasts = np.cumsum([end - start for _, start, end in pages], dtype=np.int64) - 1
        successors = kept + 1
        successors[lasts] = len(step.rows) + np.arange(len(lasts))
        newest = self._embed([sequence.token_ids[end] for sequence, _, end in pages])
        embeddings = ops.gather(ops.concatenate([step.rows, newest]), ops.upload(successors))

        outputs = ops.upload(lasts[[chunk.sequence in wanted for chunk in pages]])
        x = self._run(pages, ops.gather(self._states, ops.upload(kept)), embeddings, outputs)
        return [chunk for chunk in pages if chunk.sequence in wanted], x

    def _embed(self, tokens: list[int]) -> Buffer:
        return self._decoder.embed(self._ops.upload(np.array(tokens, np.int64)))

    def _run(
        self, pages: Pages, states: Buffer, embeddings: Buffer, outputs: Buffer | None
    ) -> Buffer:
        ops, metadata, chunks = self._ops, self._metadata, list(pages)
        counts = [end - start for _, start, end in chunks]
        metadata.assign(counts, [chunk.end for chunk in chunks], list(pages.values()))
        tables = tuple(map(ops.upload, self._decoder.config.positional(positions_of(chunks))))
        batch = Batch(embeddings, metadata, metadata, metadata, tables, {}, outputs, ops=ops)
        with ops.running_ahead():
            return self._head(states, batch, self._cache)
