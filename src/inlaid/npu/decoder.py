"""The compiled layers, run over a prompt in slices.

A layer's file holds several shape groups. Each prefill group takes one slice of rows, and a cache
of some capacity; its mask has a column for each place of the cache, then one for each row.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inlaid.errors import CheckpointError
from inlaid.npu.session import Array, AxeraSession

MAX_TOKENS = 2047  # The context that packages are compiled for.
HIDDEN = -65536  # The mask value of a token that is not attended to.

_INPUTS = {"input", "indices", "mask", "K_cache", "V_cache"}
_OUTPUTS = ("output", "K_cache_out", "V_cache_out")


class Result(NamedTuple):
    """A layer's outputs for one slice, unpadded. Keys are rotated, so any order suits a cache."""

    rows: Array
    keys: Array
    values: Array


class Layer:
    def __init__(self, session: AxeraSession) -> None:
        self.session = session
        self._groups: dict[int, int] = {}  # By the capacity of their cache.
        self.slice_length = self.width = 0
        for group in range(session.group_count()):
            ports = session.inputs(group)
            if missing := _INPUTS - ports.keys() or _OUTPUTS - session.outputs(group).keys():
                raise CheckpointError(
                    f"{session.path} is no decoder layer: it lacks {', '.join(sorted(missing))}"
                )
            length, width = ports["input"].shape[-2:]
            if length > 1 and self.slice_length in (0, length):  # One row: a group for decoding.
                self.slice_length, self.width = length, width
                self._groups.setdefault(ports["mask"].shape[-1] - length, group)
        if not self._groups:
            raise CheckpointError(f"{session.path} has no prefill groups; compile it with some")
        self.max_tokens = (max(self._groups) // self.slice_length + 1) * self.slice_length

    def run(
        self,
        rows: Array,
        start: int,
        context: Sequence[Result],
        causal: bool,
        adapter: Mapping[str, Array],
    ) -> Result:
        """Runs one slice from position `start`. It also attends to every token of `context`."""
        count, cached = len(rows), sum(len(result.keys) for result in context)
        capacity = min(capacity for capacity in self._groups if capacity >= cached)
        group = self._groups[capacity]
        ports = self.session.inputs(group)

        def padded(name: str, parts: Sequence[Array]) -> Array:
            array = np.zeros(ports[name].shape, ports[name].dtype)
            if parts:
                joined = np.concatenate(parts)
                array[..., : len(joined), :] = joined
            return array

        visible = np.zeros((self.slice_length, capacity + self.slice_length), bool)
        visible[:count, :cached] = True
        visible[:count, capacity : capacity + count] = np.tri(count, dtype=bool) if causal else True
        positions = np.arange(start, start + self.slice_length)
        feed = {
            "input": padded("input", [rows]),
            "K_cache": padded("K_cache", [result.keys for result in context]),
            "V_cache": padded("V_cache", [result.values for result in context]),
            # Three rows of indices are three rotary axes, which plain positions advance together.
            "indices": np.broadcast_to(positions, ports["indices"].shape),
            "mask": np.where(visible, np.float32(0), np.float32(HIDDEN))[None],
        }
        outputs = self.session.run({**feed, **adapter}, group)
        return Result(*(outputs[name][0, :count] for name in _OUTPUTS))


class Decoder:
    def __init__(self, layers: list[Layer], post: AxeraSession, causal: bool, exact: bool) -> None:
        self.layers, self._post, self._causal = layers, post, causal
        self._looks_ahead = exact and not causal
        self.slice_length, self.width = layers[0].slice_length, layers[0].width
        self.max_tokens = min(MAX_TOKENS, *(layer.max_tokens for layer in layers))
        for layer in layers:
            if (layer.slice_length, layer.width) != (self.slice_length, self.width):
                raise CheckpointError(
                    f"{layer.session.path} takes slices of {layer.slice_length} x {layer.width}, "
                    f"but the first layer {self.slice_length} x {self.width}; are they one model's?"
                )
        wide = [name for name, port in post.outputs().items() if port.shape[-1] == self.width]
        self._normed = next((name for name in ("output_norm", "output") if name in wide), None)

    def last_row(
        self, rows: Array, adapters: Sequence[Mapping[str, Array]], pause: Callable[[], None] | None
    ) -> Array:
        """The last token's state after the final norm, from the prompt's [tokens, width]."""
        starts = range(0, len(rows), self.slice_length)
        slices = [rows[start : start + self.slice_length] for start in starts]
        for layer, adapter in zip(self.layers, adapters, strict=True):
            results: list[Result] = []
            for part, start in zip(slices, starts, strict=True):
                results.append(layer.run(part, start, results, self._causal, adapter))
            # Keys and values depend on the layer's input alone, so they are all right by now. Each
            # slice that had others after it runs again, with all the others as its cache. Of the
            # last layer, only the last slice is read.
            if self._looks_ahead and layer is not self.layers[-1]:
                for i, start in enumerate(starts[:-1]):
                    others = results[:i] + results[i + 1 :]
                    results[i] = layer.run(slices[i], start, others, False, adapter)
            slices = [result.rows for result in results]
            if pause:
                pause()
        row = slices[-1][-1]
        if self._normed:
            row = self._post.run({"input": row[None, None]})[self._normed]
        return row.astype(np.float32).reshape(self.width)

    def approximations(self, tokens: int) -> list[str]:
        reasons = []
        if not (self._causal or self._looks_ahead) and tokens > self.slice_length:
            reasons.append("attention is bidirectional, but no slice saw the slices after it")
        if not self._normed:
            reasons.append("the post model gives no hidden state, so the final norm is left out")
        return reasons
