"""The attributes in which a layer once gave the size of its state, over today's `state_specs`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from inlaid.layers.decoder import Layer
from inlaid.layers.state import StateSpec, StateTotals
from inlaid.ops import PAGE_TOKENS


class InklingState(NamedTuple):
    keys_and_values: Any
    convolutions: list[Any]


@dataclass(frozen=True)
class _Reserved(StateSpec):
    """Room for state that the layer allocates in its own `new_cache`."""

    window: int = 0
    nbytes: int = 0
    rewind_unit = PAGE_TOKENS

    @property
    def page_bytes(self) -> int:
        return self.nbytes


def _total(name: str) -> property:
    def read(layer: Layer) -> int:
        return getattr(StateTotals.of([vars(layer).setdefault("state_specs", [])]), name)

    def write(layer: Layer, value: int) -> None:
        more = value - read(layer)
        if name == "window":
            layer.state_specs.append(_Reserved(value))
        elif more:
            layer.state_specs.append(_Reserved(int(name == "window_page_bytes"), more))

    return property(read, write)


window, page_bytes, window_page_bytes = map(_total, ("window", "page_bytes", "window_page_bytes"))
decoder_window = property(lambda decoder: decoder.state_totals.window)
cross_slots = property(lambda config: StateTotals(cross_tokens=config.cross_tokens).text_start)
