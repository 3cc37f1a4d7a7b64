"""The ops on the C++ kernels. Each adds its stages to a program, which runs at once, unless a step
is being recorded."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch  # Before the extension, which then shares torch's OpenMP threads.
from torch import Tensor

from inlaid.ops import _native  # type: ignore[attr-defined]
from inlaid.ops.base import (
    PAGE_TOKENS,
    Activation,
    AttentionMetadata,
    Cache,
    Codes,
    Experts,
    Heads,
    Matrix,
    Norm,
    Ops,
    Rotation,
)
from inlaid.ops.buffers import Arena, Pool

assert _native.PAGE_TOKENS == PAGE_TOKENS

INT16_MAX = 2**15 - 1

# Those that this CPU runs, fastest first.
INSTRUCTION_SETS: dict[str, Any] = {isa.name: isa for isa in _native.instruction_sets()}


class NativeOps(Ops):
    def __init__(self, isa: str, threads: int) -> None:
        self.name = isa
        self.device = torch.device("cpu")
        self.fast_precisions = ("fp32", "bf16", "int8")
        self._isa = INSTRUCTION_SETS[isa]
        self._threads = threads
        self._arena = Arena()
        self._banks: WeakKeyDictionary[Experts, Any] = WeakKeyDictionary()
        self._recording: Any = None  # The program that is being written.
        self._recorded: list[Callable[[], None]] = []
        self._pool = Pool()

    def pack(self, shape: Matrix, blocks: Iterable[Tensor], bias: Tensor | None = None) -> Matrix:
        packed, row = self._new_matrix(shape, None), 0
        for block in blocks:
            biases = None if bias is None else bias[row : row + len(block)].float()
            self._call("pack", packed, row, block.float().contiguous(), biases)
            row += len(block)
        return replace(shape, packed=packed)

    def pack_codes(
        self, shape: Matrix, blocks: Iterable[Codes], bias: Tensor | None = None
    ) -> Matrix:
        packed, row = None, 0
        for block in blocks:
            scales, zeros = block.scales, [] if block.zeros is None else [block.zeros]
            tables = block.levels.numpy(), block.group_of.numpy()
            packed = packed or self._new_matrix(shape, (*tables, scales.shape[1], bool(zeros)))
            units = (scales.abs().amax(1) + 1e-30) / INT16_MAX
            numbers = torch.cat([(scales / units[:, None]).round(), *zeros], 1).short().contiguous()
            biases = None if bias is None else bias[row : row + len(block)].float()
            self._call("pack_codes", packed, row, block.codes.contiguous(), numbers, units, biases)
            row += len(block)
        return replace(shape, packed=packed)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = self._pool.tensor(*x.shape)
        self._call("norm", x, norm, out)
        return out

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Tensor | None = None,
        addend: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> Tensor:
        addend = self._updated(x, matrix, norm, addend)
        out, function = self._pool.tensor(len(x), matrix.outputs), _native.Activation[activation]
        self._call("linear", x, matrix.packed, norm, function, residual, addend, factor, out)
        return out

    def mlp(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        *,
        activation: Activation,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if self.is_adapting:
            return super().mlp(x, up, down, activation=activation, norm=norm, residual=residual)
        hidden, out = (
            self._pool.tensor(x.shape[0], up.outputs),
            self._pool.tensor(x.shape[0], down.outputs),
        )
        function = _native.Activation[activation]
        self._call("mlp", x, up.packed, down.packed, norm, function, residual, hidden, out)
        return out

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if experts not in self._banks:
            matrices = ([matrix.packed for matrix in side] for side in (experts.up, experts.down))
            self._banks[experts] = _native.Bank(*matrices)
        (rows, width), empty = x.shape, self._pool.tensor
        pairs = rows * (experts.chosen + experts.shared)
        prepared, hidden = (
            empty(rows, width + _native.ROTATION_BLOCK),
            empty(pairs, experts.up[0].outputs),
        )
        products, out = (empty(count, experts.down[0].outputs) for count in (pairs, rows))
        rule = (
            experts.scores == "sigmoid",
            experts.chosen,
            experts.shared,
            experts.scale,
            experts.bias,
        )
        function = _native.Activation[experts.activation]
        scratch = prepared, hidden, products
        self._call(
            "experts",
            x,
            logits,
            self._banks[experts],
            *rule,
            norm,
            function,
            residual,
            *scratch,
            out,
        )
        return out

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        state: Tensor,
        layout: AttentionMetadata,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self._pool.tensor(*x.shape)
        self._call("convolve", x, weights, state, layout, residual, out)
        return out

    def new_cache(self, heads: Heads, pages: int) -> Cache:
        precision = _native.Precision[heads.precision]
        packed = _native.Cache(self._isa, precision, pages, heads.number, heads.size)
        packed.attach(self._pool.words(packed.words))
        return Cache(heads, packed)

    def new_metadata(self) -> AttentionMetadata:
        layout: AttentionMetadata = _native.Layout()
        return layout

    def write_cache(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor,
        cache: Cache,
        layout: AttentionMetadata,
        *,
        rotation: Rotation | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> None:
        cos, sin = rotation or (None, None)
        self._call("write_cache", q, k, v, cache.packed, layout, cos, sin, q_norm, k_norm)

    def compact(self, cache: Cache, layout: AttentionMetadata) -> Cache:
        rounded = self.new_cache(cache.heads._replace(precision="int8"), cache.packed.pages)
        self._call("compact", cache.packed, rounded.packed, layout)
        return rounded

    def attend(
        self,
        q: Tensor,
        cache: Cache,
        layout: AttentionMetadata,
        *,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        bias: Tensor | None = None,
        gain: Tensor | None = None,
    ) -> Tensor:
        out = self._pool.tensor(*q.shape)
        self._call("attend", q, cache.packed, layout, scale, causal, window or 0, bias, gain, out)
        return out

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        calls = self._recorded
        self._open_program()
        shared, self._pool = self._pool, Pool()  # A recording keeps its buffers to itself.
        try:
            result = step()
        finally:
            self._recording, self._recorded, self._pool = None, [], shared

        def replay() -> Tensor:
            for call in calls:
                call()
            return result

        return replay

    def on_host(self, call: Callable[[], None]) -> None:
        if self._recording is None:
            call()
        else:
            self._recorded.append(call)
            self._open_program()

    def _open_program(self) -> None:
        self._recording = _native.Program(self._isa, self._threads)
        self._recorded.append(self._recording.run)

    def _new_matrix(self, shape: Matrix, coding: object) -> Any:
        precision, sizes = _native.Precision[shape.precision], (shape.outputs, shape.inputs)
        packed = _native.Matrix(self._isa, precision, *sizes, shape.gated, coding)
        packed.attach(self._arena.take(packed.words))
        return packed

    def _call(self, op: str, *arguments: object) -> None:
        program = self._recording or _native.Program(self._isa, self._threads)
        getattr(program, op)(*map(self._lower, arguments))
        if program is not self._recording:
            program.run()

    def _lower(self, argument: object) -> object:
        if isinstance(argument, Tensor):
            return (self._pool.unleased(argument) if self._recording else argument).numpy()
        if isinstance(argument, Norm):
            bias = None if argument.bias is None else argument.bias.numpy()
            return argument.weight.numpy(), bias, argument.eps, argument.centered
        return argument
