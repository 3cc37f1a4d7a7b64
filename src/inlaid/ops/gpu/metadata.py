# mypy: disable-error-code="import, no-untyped-def, no-untyped-call, untyped-decorator"
"""A batch's attention metadata on the device, and how kernels read it."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
import triton
import triton.language as tl

from inlaid.ops.paging import PAGE_TOKENS
from inlaid.ops.transfer import upload

PAGE = tl.constexpr(PAGE_TOKENS)
FIELDS = tl.constexpr(4)


class DeviceMetadata:
    """One table holds, for each sequence, its first row, its count of rows, its length and where
    in the table its pages begin; and then all the pages.

    Kernels find the table through `address`, which never moves, and their grids depend on the
    counts alone. So a recording stays valid however long its sequences grow.
    """

    def __init__(self, device: torch.device) -> None:
        self.address = torch.empty(1, dtype=torch.int64, device=device)

    def assign(
        self, counts: Sequence[int], lengths: Sequence[int], pages: Sequence[Sequence[int]], /
    ) -> None:
        self.assigned = counts, lengths, pages
        self.sequences, self.most_rows = len(counts), max(counts)
        firsts = accumulate(counts[:-1], initial=0)
        places = accumulate(map(len, pages[:-1]), initial=FIELDS.value * len(counts))
        entries = chain(*zip(firsts, counts, lengths, places, strict=True), *pages)
        # Kernels that still read the old table are ahead of any reuse of it in the same stream.
        self._table = upload(np.fromiter(entries, np.int32), self.address.device)
        self.address.fill_(self._table.data_ptr())

    def grid(self, tile: int, depth: int, per_row: int = 1) -> tuple[int, int, int]:
        """Tiles of rows, by sequences, by `depth`. A tile past its sequence's rows does nothing."""
        return triton.cdiv(self.most_rows * per_row, tile), self.sequences, depth


@triton.jit
def own_sequence(metadata):
    """This program's first row, count of rows, length and pages."""
    table = tl.load(metadata).to(tl.pointer_type(tl.int32))
    entry = table + FIELDS * tl.program_id(1)
    first = tl.load(entry).to(tl.int64)
    return first, tl.load(entry + 1), tl.load(entry + 2), table + tl.load(entry + 3)


@triton.jit
def page_of(pages, tokens, mask):
    return tl.load(pages + tokens // PAGE, mask, other=0).to(tl.int64)


@triton.jit
def slot_of(pages, tokens, mask):
    """The tokens' rows in a cache."""
    return page_of(pages, tokens, mask) * PAGE + tokens % PAGE
