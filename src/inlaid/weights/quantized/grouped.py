"""GPTQ and AWQ: whole numbers packed in int32, with a scale and a zero for each group of inputs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from inlaid.ops import Codes
from inlaid.weights.coded import Array, Coded
from inlaid.weights.quantized.scheme import FLOATS, Parts, Scheme, in_groups, source_of, unpacked
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import Stored, in_blocks

WORDS = ("I32",)
AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in its word each of 8 neighbouring outputs lies.

# From a range of outputs to their codes, scales and zeros: `[outputs, inputs or groups]` each.
Reader = Callable[[slice], tuple[Array, Array, Array]]


class Grouped(Scheme):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.bits, self.group_size = settings.get("bits", 4), settings.get("group_size") or -1
        if self.bits not in (2, 4, 8):
            raise ValueError(f"in {self.bits} bits")
        self.per_word = 32 // self.bits

    def find(self, parts: Parts) -> list[str]:
        return [f"{layer}.weight" for layer in parts.prefixes(".qweight")]

    def outline(self, shape: Shape) -> Coded | None:
        return self._coding(shape[1]) if len(shape) == 2 and self.bits <= 4 else None

    def _coding(self, inputs: int) -> Coded:
        levels = np.arange(max(16, 1 << self.bits), dtype=np.float32)
        return in_groups(levels, inputs, self.group_size, has_zeros=True)

    def _ordered(self, parts: Parts, name: str, inputs: int) -> Coded:
        """With activation order, the tensor `name` gives each input's group."""
        coding = self._coding(inputs)
        if name not in parts.left:
            return coding
        group_of = parts.read(parts.take(name, WORDS, (inputs,))).copy()
        if not 0 <= group_of.min() <= group_of.max() < coding.groups:
            raise ValueError(f"{name} names a group past the {coding.groups} that there are")
        return replace(coding, group_of=group_of)

    def _words(self, values: int) -> int:
        return -(-values // self.per_word)

    def _across(
        self, parts: Parts, tensor: Stored, outputs: slice, order: list[int] | None = None
    ) -> Array:
        """Unpacks `[outputs, n]` from a tensor that is stored as `[n, words of outputs]`."""
        first, skipped = divmod(outputs.start, self.per_word)
        words = parts.read(tensor, slice(None), slice(first, self._words(outputs.stop)))
        shifts = self.bits * np.array(order or range(self.per_word), np.int32)
        fields = (np.ascontiguousarray(words.T)[:, None] >> shifts[:, None]).astype(np.uint8)
        fields &= (1 << self.bits) - 1
        return fields.reshape(-1, len(words))[skipped : skipped + outputs.stop - outputs.start]


class Gptq(Grouped):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if settings.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
            raise ValueError(f"in the layout {'marlin' if layout == 'gptq' else layout!r}")
        self._zero_offset = int(layout == "gptq")  # The first version stores each zero less 1.

    def source(self, parts: Parts, name: str) -> Source:
        at = name.removesuffix(".weight")
        weight = parts.take(f"{at}.qweight", WORDS)
        words, outputs = weight.shape
        coding = self._ordered(parts, f"{at}.g_idx", words * self.per_word)
        scales = parts.take(f"{at}.scales", FLOATS, (coding.groups, outputs))
        zeros = parts.take(f"{at}.qzeros", WORDS, (coding.groups, self._words(outputs)))

        def read(rows: slice) -> tuple[Array, Array, Array]:
            return (
                unpacked(parts.read(weight, slice(None), rows).T, self.bits),
                parts.read(scales, slice(None), rows).T,
                self._across(parts, zeros, rows) + self._zero_offset & (1 << self.bits) - 1,
            )

        return _source(outputs, coding, read)


class Awq(Grouped):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if (layout, self.bits) != ("gemm", 4):
            raise ValueError(f"in the layout {layout!r} of {self.bits} bits")

    def source(self, parts: Parts, name: str) -> Source:
        at = name.removesuffix(".weight")
        weight = parts.take(f"{at}.qweight", WORDS)
        inputs, words = weight.shape
        coding, outputs = self._coding(inputs), words * self.per_word
        scales = parts.take(f"{at}.scales", FLOATS, (coding.groups, outputs))
        zeros = parts.take(f"{at}.qzeros", WORDS, (coding.groups, words))

        def read(rows: slice) -> tuple[Array, Array, Array]:
            return (
                self._across(parts, weight, rows, AWQ_FIELDS),
                parts.read(scales, slice(None), rows).T,
                self._across(parts, zeros, rows, AWQ_FIELDS),
            )

        return _source(outputs, coding, read)


class PackQuantized(Grouped):
    """GPTQ or AWQ weights, as compressed-tensors stores them."""

    def find(self, parts: Parts) -> list[str]:
        return parts.prefixes("_packed")

    def source(self, parts: Parts, name: str) -> Source:
        outputs, inputs = parts.read(parts.take(f"{name}_shape", ("I32", "I64"), (2,))).tolist()
        weight = parts.take(f"{name}_packed", WORDS, (outputs, self._words(inputs)))
        coding = self._ordered(parts, f"{name}_g_idx", inputs)
        scales = parts.take(f"{name}_scale", FLOATS, (outputs, coding.groups))
        zeros = None
        if f"{name}_zero_point" in parts.left:
            zeros = parts.take(f"{name}_zero_point", WORDS, (self._words(outputs), coding.groups))

        def read(rows: slice) -> tuple[Array, Array, Array]:
            factors = parts.read(scales, rows)
            middle = np.full(factors.shape, 1 << self.bits - 1)
            return (
                unpacked(parts.read(weight, rows), self.bits)[:, :inputs],
                factors,
                unpacked(parts.read(zeros).T, self.bits).T[rows] if zeros else middle,
            )

        return _source(outputs, coding, read)


def _source(outputs: int, coding: Coded, reader: Reader) -> Source:
    inputs = len(coding.group_of)

    def read(first: int, end: int) -> Iterator[Codes]:
        for codes, scales, zeros in map(reader, in_blocks(first, end, inputs)):
            scales, zeros = (x.astype(np.float32, "C") for x in (scales, zeros))
            yield Codes(codes, coding.levels, coding.group_of, scales, zeros)

    return source_of((outputs, inputs), replace(coding, read=read))
