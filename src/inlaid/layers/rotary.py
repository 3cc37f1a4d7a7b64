"""Rotary position embeddings, over one axis or several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.weights.settings import section, setting, with_defaults, without_nulls

# The numbers that a scaling may state. Its type decides which of them it needs.
SCALING_NUMBERS = (
    *("factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
    *("mscale", "mscale_all_dim", "attention_factor", "original_max_position_embeddings"),
)


Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    frequencies: Floats  # [head size / 2]
    amplitude: float | Floats = 1.0  # For all frequencies, or for each.
    axes: NDArray[np.int64] | None = None  # The axis of the position that each frequency follows.

    def __call__(self, positions: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """Cosines and sines. `positions` is `[rows, axes]`; a single column stands for all axes."""
        positions = np.asarray(positions)
        if positions.shape[1] > 1:
            positions = positions.take(np.asarray(self.axes), axis=1)
        angles = positions.astype(np.float32) * np.asarray(self.frequencies)
        # numpy's fp32 functions round less exactly, and differently on each instruction set.
        exact, amplitude = angles.astype(np.float64), np.asarray(self.amplitude, np.float32)
        cos, sin = np.cos(exact).astype(np.float32), np.sin(exact).astype(np.float32)
        return cos * amplitude, sin * amplitude

    def padded(self, head_size: int) -> "RotaryEmbedding":
        """For a larger head, whose further pairs of channels stay as they are."""
        count = len(self.frequencies)
        still = 0, head_size // 2 - count
        amplitude = np.pad(np.full(count, self.amplitude, np.float32), still, constant_values=1)
        axes = None if self.axes is None else np.pad(self.axes, still)
        return RotaryEmbedding(np.pad(self.frequencies, still), amplitude, axes)


def partial_rotation_order(head_size: int, rotated: int) -> NDArray[np.int64]:
    """An order of a head's channels in which its first `rotated` are the pairs that a `padded`
    embedding turns."""
    turning, still = np.split(np.arange(head_size), [rotated])
    return np.hstack([turning.reshape(2, -1), still.reshape(2, -1)]).ravel()


def inverse_frequencies(head_size: int, base: float) -> Floats:
    """Each step is rounded to fp32 as the references do, since long contexts magnify it."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    return np.reciprocal((base ** exponents.astype(np.float64)).astype(np.float32))


def rope_parameters(config: Mapping[str, Any], base: float = 10_000.0) -> dict[str, Any]:
    """`rope_parameters`, or the older `rope_theta` with `rope_scaling`, in the newer form. It
    always has a `rope_type` and a `rope_theta`, which by default is `base`."""
    rope = section(config, "rope_scaling") or section(config, "rope_parameters")
    if nested := [key for key, value in rope.items() if isinstance(value, Mapping)]:
        raise ValueError(f"rope_parameters by type of layer ({nested[0]}) are not supported")
    rope = without_nulls(rope)
    if "rope_theta" not in rope:
        rope["rope_theta"] = setting(config, "rope_theta", base)
    if (trained := config.get("original_max_position_embeddings")) is not None:
        rope["original_max_position_embeddings"] = trained  # It wins, as in transformers.
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (1, None):
        raise ValueError("partial_rotary_factor is not supported")
    kinds = {key: 1.0 for key in SCALING_NUMBERS if key in rope}
    return with_defaults(
        rope, kinds | {"rope_theta": base, "rope_type": rope.get("type", "default")}
    )


def rotary_from_config(config: Mapping[str, Any], head_size: int) -> RotaryEmbedding:
    rope = rope_parameters(config)
    base = rope["rope_theta"]
    frequencies = inverse_frequencies(head_size, base)
    trained = rope.get("original_max_position_embeddings", config["max_position_embeddings"])

    match kind := rope["rope_type"]:
        case "default" | "dynamic":  # They differ only past max_position_embeddings.
            return RotaryEmbedding(frequencies)
        case "linear":
            return RotaryEmbedding(frequencies / rope["factor"])
        case "llama3":
            turns = trained * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            return RotaryEmbedding(
                _slow_down(frequencies, rope["factor"], (high - turns) / (high - low))
            )
        case "yarn":
            factor = rope.get("factor") or config["max_position_embeddings"] / trained
            return _yarn(frequencies, rope, base, trained, factor)
    raise ValueError(f"the rotary scaling {kind!r} is not supported")


def _slow_down(frequencies: Floats, factor: float, share: Floats) -> Floats:
    """From unchanged where `share` is 0 or less, to `factor` times slower where it is 1 or more."""
    return frequencies + (frequencies / factor - frequencies) * share.clip(0, 1)


def _yarn(
    frequencies: Floats, rope: Mapping[str, Any], base: float, trained: int, factor: float
) -> RotaryEmbedding:
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * turns), base)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_makes(rope.get("beta_fast") or 32)
    last = pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    amplitude = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both else gain(1)
    return RotaryEmbedding(
        _slow_down(frequencies, factor, share), rope.get("attention_factor") or amplitude
    )
