"""What a layer keeps of a sequence between steps. Each layer states it, as a list of specs.

The memory plan, the page pools, the prefix cache and rollback read only the totals of these specs.
A layer that reads another's keys and values states nothing, and finds them in `Batch.caches`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm
from typing import Any, NamedTuple

from inlaid.ops import PAGE_TOKENS, Buffer, Cache, Heads, Ops, pages_for


class StateSpec:
    """State that lies in pages of `PAGE_TOKENS` tokens."""

    # How many tokens back the layer looks, or 0 for the whole sequence. State with a window lies
    # in a second pool, whose pages a sequence holds only while they are near its end.
    window = 0
    # A sequence can be cut back only to a multiple of this many tokens.
    rewind_unit = 1
    slot_bytes = 0  # State with a size here lies in a third pool, of slots.

    @property
    def page_bytes(self) -> int:
        return 0

    def allocate(self, ops: Ops, pages: int) -> Any:
        """Storage for all pages of its pool, or None if the state lies in another spec's."""
        return None


@dataclass(frozen=True)
class KeyValueSpec(StateSpec):
    heads: Heads
    window: int = 0

    @property
    def page_bytes(self) -> int:
        return self.heads.page_bytes

    def allocate(self, ops: Ops, pages: int) -> Cache:
        return ops.new_cache(self.heads, pages)


@dataclass(frozen=True)
class CrossAttentionSpec(StateSpec):
    """Keys and values of the encoder rows with which every prompt begins. They fill the sequence's
    first pages in the layer's own cache."""

    tokens: int


@dataclass(frozen=True)
class ConvolutionSpec(StateSpec):
    """The last inputs of a causal convolution. A page keeps only its own last ones."""

    width: int
    window: int  # The number of taps.
    rewind_unit = PAGE_TOKENS

    @property
    def page_bytes(self) -> int:
        return 4 * (self.window - 1) * self.width

    def allocate(self, ops: Ops, pages: int) -> Buffer:
        return ops.new_state(pages, self.window, self.width)


class RecurrentSpec(StateSpec):
    """A summary of the whole sequence, which each token changes. Only a few places can be kept."""

    def __init__(self, floats: int) -> None:
        self.slot_bytes = 4 * floats

    def allocate(self, ops: Ops, pages: int) -> Buffer:
        return ops.new_slots(pages, self.slot_bytes // 4)


class StateTotals(NamedTuple):
    """The specs of all layers, summed. Sizes are those of the fullest pipeline stage."""

    page_bytes: int = 0
    window_page_bytes: int = 0
    window: int = 0
    rewind_unit: int = 1
    cross_tokens: int = 0
    slot_bytes: int = 0

    @classmethod
    def of(cls, stages: Sequence[Sequence[StateSpec]]) -> "StateTotals":
        specs = [spec for stage in stages for spec in stage]
        return cls(
            page_bytes=max(sum(s.page_bytes for s in own if not s.window) for own in stages),
            window_page_bytes=max(sum(s.page_bytes for s in own if s.window) for own in stages),
            window=max((spec.window for spec in specs), default=0),
            rewind_unit=lcm(*(spec.rewind_unit for spec in specs)),
            cross_tokens=max(
                (spec.tokens for spec in specs if isinstance(spec, CrossAttentionSpec)), default=0
            ),
            slot_bytes=max(sum(spec.slot_bytes for spec in own) for own in stages),
        )

    @property
    def text_start(self) -> int:
        """The index in a sequence of its first token, after any pages of cross-attention keys."""
        return pages_for(self.cross_tokens) * PAGE_TOKENS
