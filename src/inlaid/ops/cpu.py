"""The ops on the C++ kernels. Each adds its work to a program, which runs at once unless a step is
being recorded. Layout and elementwise ops are numpy's, and are recorded as calls."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from operator import setitem
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from inlaid.ops import _native  # type: ignore[attr-defined]
from inlaid.ops.base import Ops
from inlaid.ops.buffer import CpuBuffer
from inlaid.ops.memory import Arena, Pool, untouched_words
from inlaid.ops.paging import PAGE_TOKENS
from inlaid.ops.sampling import Draw, Logits, Sampled
from inlaid.ops.types import (
    Activation,
    AttentionMetadata,
    B,
    Cache,
    Codes,
    DeltaRule,
    ExactRows,
    Experts,
    Heads,
    Matrix,
    Norm,
    Rotation,
)

if TYPE_CHECKING:
    from inlaid.ops.tensors import TensorOps

assert _native.PAGE_TOKENS == PAGE_TOKENS

INT16_MAX = 2**15 - 1
# Arguments that the kernels take as they are. All others are buffers or norms.
_PLAIN = (
    *(NoneType, int, float, np.number, np.ndarray, _native.Activation, _native.Formula),
    *(_native.Matrix, _native.Cache, _native.Bank, _native.AttentionMetadata),
)

# The instruction sets that this CPU runs, fastest first.
INSTRUCTION_SETS: dict[str, Any] = {isa.name: isa for isa in _native.instruction_sets()}


class KernelOps(Ops[B]):
    """The kernels read numpy arrays. A subclass says in what kind of buffer models see those."""

    rescores = True

    def __init__(self, isa: str, threads: int) -> None:
        self.name = isa
        self.fast_precisions = ("fp32", "bf16", "int16", "int8")
        self.cache_precisions = ("int16", "bf16", "int8", "fp32")
        if isa in ("i8mm", "neon"):  # Unlike most x86, Arm multiplies int16 no faster than fp32.
            self.cache_precisions = ("bf16", "int16", "int8", "fp32")
        elif isa != "avx512":  # That one multiplies bf16 as fast.
            self.half = "int16"
        self._isa = INSTRUCTION_SETS[isa]
        self._threads = threads
        self._arena = Arena()
        self._banks: WeakKeyDictionary[Experts[B], Any] = WeakKeyDictionary()
        self._exports: WeakKeyDictionary[Matrix, list[NDArray[Any]]] = WeakKeyDictionary()
        self._pages: WeakKeyDictionary[Cache, NDArray[Any]] = WeakKeyDictionary()
        self._recording: Any = None  # The program that is being written.
        self._recorded: list[Callable[[], None]] = []
        self._pool = Pool()
        self._runs_ahead = False
        self._started: Any = None  # The program that workers may still be running.

    @abstractmethod
    def _wrap(self, array: NDArray[Any]) -> B: ...

    @abstractmethod
    def _unwrap(self, x: B) -> NDArray[Any]: ...

    def with_tensors(self) -> "TensorOps":
        from inlaid.ops.tensors import TensorOps

        return TensorOps(self.name, self._threads)

    @property
    def kernels_file(self) -> Path:
        return Path(_native.__file__)

    def download(self, x: B) -> NDArray[Any]:
        if self._recording:
            raise RuntimeError("a decode step may only call ops: replays would not read it again")
        self._catch_up()
        return self._unwrap(x)

    def placeholder(self, shape: Sequence[int], dtype: DTypeLike) -> B:
        value = np.zeros(1, dtype)
        return self._wrap(np.ndarray(shape, dtype, value.view(np.uint8), strides=[0] * len(shape)))

    def pack(
        self, shape: Matrix, blocks: Iterable[NDArray[Any]], bias: NDArray[Any] | None = None
    ) -> Matrix:
        matrix, row = self._new_matrix(shape), 0
        for block in map(np.asarray, blocks):
            bits = block.view(np.uint16) if block.dtype == ml_dtypes.bfloat16 else block
            is_narrow = bits.dtype in (np.uint16, np.float16)  # The kernels widen on all threads.
            values = np.ascontiguousarray(bits) if is_narrow else _floats(bits)
            biases = None if bias is None else _floats(bias[row : row + len(block)])
            self._run_now("pack", matrix.packed, row, values, biases)
            row += len(block)
        return matrix

    def pack_codes(
        self, shape: Matrix, blocks: Iterable[Codes], bias: NDArray[Any] | None = None
    ) -> Matrix:
        matrix, row = None, 0
        for block in blocks:
            scales, zeros = _floats(block.scales), [] if block.zeros is None else [block.zeros]
            tables = _floats(block.levels), np.ascontiguousarray(block.group_of, np.int32)
            counts = np.array([scales.shape[1], len(zeros)])
            matrix = matrix or self._new_matrix(shape, (*tables, counts))
            units = (np.abs(scales).max(1) + 1e-30) / INT16_MAX
            numbers = np.hstack([(scales / units[:, None]).round(), *zeros]).astype(np.int16, "C")
            biases = None if bias is None else _floats(bias[row : row + len(block)])
            codes = np.ascontiguousarray(block.codes)
            self._run_now("pack_codes", matrix.packed, row, codes, numbers, units, biases)
            row += len(block)
        assert matrix
        return matrix

    def export(self, matrix: Matrix) -> Sequence[NDArray[Any]]:
        return self._exports[matrix]

    def restore(self, shape: Matrix, arrays: Sequence[NDArray[Any]]) -> Matrix:
        return self._new_matrix(shape, arrays[1:], arrays[0])

    def first_outputs(self, matrix: Matrix, count: int) -> Matrix:
        words, *tables = self._exports[matrix]
        return self._new_matrix(replace(matrix, outputs=count, updates={}), tables, words)

    def empty(self, *shape: int) -> B:
        return self._wrap(self._pool.floats(shape))

    def zeros(self, *shape: int) -> B:
        out = self.empty(*shape)
        self._numpy(lambda out: out.fill(0), out)
        return out

    def clone(self, x: B) -> B:
        out = self._wrap(np.empty(x.shape, np.float32))
        self.copy(out, x)
        return out

    def copy(self, target: B, source: B) -> None:
        self._numpy(np.copyto, target, source)

    def gather(self, x: B, rows: B) -> B:
        out = self.empty(len(rows), *x.shape[1:])
        self._numpy(lambda x, rows, out: np.copyto(out, x[rows]), x, rows, out)
        return out

    def scatter(self, target: B, rows: B, source: B) -> None:
        self._numpy(setitem, target, rows, source)

    def concatenate(self, parts: Sequence[B], dim: int = 0) -> B:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        out = self.empty(*shape)
        self._numpy(lambda out, *parts: np.concatenate(parts, dim, out=out), out, *parts)
        return out

    def add(self, x: B, y: B) -> B:
        out = self.empty(*x.shape)
        self._numpy(np.add, x, y, out)
        return out

    def scale(self, x: B, factor: float) -> B:
        out = self.empty(*x.shape)
        self._numpy(lambda x, out: np.multiply(x, factor, out), x, out)
        return out

    def activate(self, x: B, activation: Activation) -> B:
        out = self.empty(*x.shape)
        self._call("activate", x, _native.Activation[activation], out)
        return out

    def multiply(self, x: B, y: B) -> B:
        return self._elementwise("product", x, y)

    def gate(self, x: B, y: B, residual: B | None = None) -> B:
        return self._elementwise("sigmoid_gate", x, y, residual=residual)

    def clamp(self, x: B, low: float, high: float) -> B:
        return self._elementwise("clamp", x, a=low, b=high)

    def soft_cap(self, x: B, cap: float) -> B:
        return self._elementwise("soft_cap", x, a=cap)

    def add_norm(self, x: B, norm: Norm[B], residual: B, scale: float = 1.0) -> B:
        return self._elementwise("scaled_sum", x, residual, a=scale, norm=norm)

    def new_state(self, pages: int, taps: int, width: int) -> B:
        words = untouched_words(pages * (taps - 1) * width)
        return self._wrap(words.view(np.float32).reshape(-1, width))

    def norm(self, x: B, norm: Norm[B]) -> B:
        out = self.empty(*x.shape)
        self._call("norm", x, norm, out)
        return out

    def linear(
        self,
        x: B,
        matrix: Matrix,
        *,
        norm: Norm[B] | None = None,
        activation: Activation = "none",
        residual: B | None = None,
        addend: B | None = None,
        factor: B | None = None,
    ) -> B:
        addend = self._updated(x, matrix, norm, addend)
        out, function = self.empty(len(x), matrix.outputs), _native.Activation[activation]
        self._call("linear", x, matrix.packed, norm, function, residual, addend, factor, out)
        return out

    def logits(self, x: B, head: Matrix, norm: Norm[B], exact: ExactRows[B] | None = None) -> B:
        if not exact:
            return super().logits(x, head, norm)
        states = self.norm(x, norm)
        addend = self._updated(states, head, None, None)
        out = self.linear(states, replace(head, updates={}), addend=addend)
        self._call(
            "rescore", states, self._unwrap(exact.table).view(np.uint16), exact.scale, addend, out
        )
        return out

    def mlp(
        self,
        x: B,
        up: Matrix,
        down: Matrix,
        *,
        activation: Activation,
        norm: Norm[B] | None = None,
        residual: B | None = None,
    ) -> B:
        if self.is_adapting:
            return super().mlp(x, up, down, activation=activation, norm=norm, residual=residual)
        hidden, out = self.empty(len(x), up.outputs), self.empty(len(x), down.outputs)
        function = _native.Activation[activation]
        self._call("mlp", x, up.packed, down.packed, norm, function, residual, hidden, out)
        return out

    def experts(
        self,
        x: B,
        logits: B,
        experts: Experts[B],
        *,
        norm: Norm[B] | None = None,
        residual: B | None = None,
    ) -> B:
        if experts not in self._banks:
            matrices = ([matrix.packed for matrix in side] for side in (experts.up, experts.down))
            self._banks[experts] = _native.Bank(*matrices)
        (rows, width), outputs = x.shape, experts.down[0].outputs
        pairs = rows * (experts.chosen + experts.shared)
        prepared = self.empty(rows, width + _native.ROTATION_BLOCK)
        scratch = prepared, self.empty(pairs, experts.up[0].outputs), self.empty(pairs, outputs)
        rule = experts.scores == "sigmoid", experts.chosen, experts.shared, experts.scale
        inputs = x, logits, self._banks[experts], *rule, experts.bias, norm
        out, function = self.empty(rows, outputs), _native.Activation[experts.activation]
        self._call("experts", *inputs, function, residual, *scratch, out)
        return out

    def convolve(
        self,
        x: B,
        weights: B,
        state: B,
        metadata: AttentionMetadata,
        residual: B | None = None,
    ) -> B:
        out = self.empty(*x.shape)
        self._call("convolve", x, weights, state, metadata, residual, out)
        return out

    def delta_rule(self, x: B, gates: B, rule: DeltaRule[B], state: B, slots: B) -> B:
        mixed = self.empty(len(x), rule.channels + gates.shape[1])
        out = self.empty(len(x), rule.value_heads * rule.value_size)
        weights = rule.key_heads, rule.key_size, rule.filters, rule.rates, rule.norm
        self._call("delta_rule", x, gates, *weights, state, slots, mixed, out)
        return out

    def new_cache(self, heads: Heads, pages: int) -> Cache:
        return self._new_cache(heads, pages, heads.precision)

    def prefault(self, cache: Cache, page: int) -> None:
        self._pages[cache][page] = 0

    def new_metadata(self) -> AttentionMetadata:
        metadata: AttentionMetadata = _native.AttentionMetadata()
        return metadata

    def write_cache(
        self,
        q: B | None,
        k: B,
        v: B,
        cache: Cache,
        metadata: AttentionMetadata,
        *,
        rotation: Rotation[B] | None = None,
        q_norm: Norm[B] | None = None,
        k_norm: Norm[B] | None = None,
    ) -> None:
        cos, sin = rotation or (None, None)
        self._call("write_cache", q, k, v, cache.packed, metadata, cos, sin, q_norm, k_norm)

    def position(self, q: B, rotation: Rotation[B], norm: Norm[B] | None = None) -> None:
        self._call("position", q, *rotation, norm)

    def compact(self, cache: Cache, metadata: AttentionMetadata) -> Cache:
        rounded = self._new_cache(
            cache.heads._replace(precision="int8"), cache.packed.pages, "compact"
        )
        self._call("compact", cache.packed, rounded.packed, metadata)
        return rounded

    def attend(
        self,
        q: B,
        cache: Cache,
        metadata: AttentionMetadata,
        *,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        bias: B | None = None,
        gain: B | None = None,
        ahead: B | None = None,
    ) -> B:
        out = self.empty(*q.shape)
        options = scale, causal, window or 0, bias, gain
        self._call("attend", q, cache.packed, metadata, *options, out, ahead)
        return out

    def scores(
        self, q: B, cache: Cache, metadata: AttentionMetadata, head: int, keys: int, scale: float
    ) -> B:
        out = self.empty(len(q), keys)
        self._call("scores", q, cache.packed, metadata, head, scale, out)
        return out

    def sample(self, logits: Logits, rows: Sequence[int], draws: Sequence[Draw]) -> list[Sampled]:
        # A draw's results are its likeliest tokens, and last the chosen one.
        sizes = (min(draw.top_logprobs or 0, logits.shape[1]) + 1 for draw in draws)
        bounds = list(accumulate(sizes, initial=0))
        tokens, logprobs = np.empty(bounds[-1], np.int32), np.empty(bounds[-1])
        plain = [(row, *draw) for row, draw in zip(rows, draws, strict=True)]
        self._run_now("sample", logits, plain, tokens, logprobs)
        ids, results = tokens.tolist(), []
        for draw, (first, end) in zip(draws, pairwise(bounds), strict=True):
            if draw.top_logprobs is None or ids[end - 1] < 0:
                results.append(Sampled(ids[end - 1]))
            else:
                listed = zip(ids[first:end], logprobs[first:end].tolist(), strict=True)
                results.append(Sampled(ids[end - 1], dict(listed)))
        return results

    def record(self, step: Callable[[], B]) -> Callable[[], B]:
        calls = self._recorded
        self._open_program()
        shared, self._pool = self._pool, Pool()  # A recording keeps its buffers to itself.
        try:
            result = step()
        finally:
            self._recording, self._recorded, self._pool = None, [], shared

        def replay() -> B:
            for call in calls:
                call()
            return result

        return replay

    def on_host(self, call: Callable[[], None]) -> None:
        if self._recording is None:
            self._catch_up()
            call()
        else:
            self._recorded.append(call)
            self._open_program()

    def _elementwise(
        self,
        formula: str,
        x: B,
        y: B | None = None,
        *,
        a: float = 0.0,
        b: float = 0.0,
        norm: Norm[B] | None = None,
        residual: B | None = None,
    ) -> B:
        out = self.empty(*x.shape)
        self._call("elementwise", _native.Formula[formula], x, y, a, b, norm, residual, out)
        return out

    def _open_program(self) -> None:
        self._recording = _native.Program(self._isa, self._threads)
        self._recorded.append(self._recording.run)

    def _new_cache(self, heads: Heads, pages: int, layout: str) -> Cache:
        sizes = pages, heads.number, heads.size
        packed = _native.Cache(self._isa, _native.CacheFormat[layout], *sizes)
        packed.attach(words := self._pool.words(packed.words))
        self._pages[cache := Cache(heads, packed)] = words.reshape(pages, -1)
        return cache

    def _new_matrix(
        self, shape: Matrix, tables: Sequence[NDArray[Any]] = (), words: NDArray[Any] | None = None
    ) -> Matrix:
        """A matrix is its words and, if it is coded, its `tables`: the levels, each input's group,
        and the number of groups with whether they have zeros. Without `words`, they are zeros."""
        coding = None
        if tables:
            levels, group_of, (groups, has_zeros) = tables
            coding = levels, group_of, int(groups), bool(has_zeros)
        precision, sizes = _native.Precision[shape.precision], (shape.outputs, shape.inputs)
        packed = _native.Matrix(self._isa, precision, *sizes, shape.gated, coding)
        words = self._arena.take(packed.words) if words is None else words[: packed.words]
        packed.attach(words)
        self._exports[matrix := replace(shape, packed=packed)] = [words, *tables]
        return matrix

    def _call(self, op: str, *arguments: object) -> None:
        lowered = [x if isinstance(x, _PLAIN) else self._lower(x) for x in arguments]
        if self._recording:
            getattr(self._recording, op)(*lowered)
        elif self._runs_ahead:
            program = self._program(op, *lowered)
            program.start()
            self._started = program
        else:
            self._run_now(op, *lowered)

    def _run_now(self, op: str, *arguments: object) -> None:
        self._program(op, *arguments).run()

    def _program(self, op: str, *arguments: object) -> Any:
        program = _native.Program(self._isa, self._threads)
        getattr(program, op)(*arguments)
        return program

    def _catch_up(self) -> None:
        if self._started:
            self._started.finish()
            self._started = None

    def _numpy(self, function: Callable[..., Any], *buffers: B) -> None:
        self.on_host(partial(function, *map(self._lower, buffers)))

    def _lower(self, argument: Any) -> object:
        """A buffer or a norm, as the kernels take it."""
        if isinstance(argument, Norm):
            bias = None if argument.bias is None else self._unwrap(argument.bias)
            return self._unwrap(argument.weight), bias, argument.eps, argument.centered
        array = self._unwrap(argument)
        return self._pool.unleased(array) if self._recording else array


class CpuOps(KernelOps[CpuBuffer]):
    device = "cpu"

    def upload(self, values: NDArray[Any] | CpuBuffer) -> CpuBuffer:
        return (
            values
            if isinstance(values, CpuBuffer)
            else CpuBuffer(np.require(values, None, ["C", "W"]))
        )

    @contextmanager
    def running_ahead(self) -> Iterator[None]:
        """Only opaque buffers allow it: their values are read through ops, which catch up first."""
        outer, self._runs_ahead = self._runs_ahead, True
        try:
            yield
        finally:
            self._runs_ahead = outer
            self._catch_up()

    def _wrap(self, array: NDArray[Any]) -> CpuBuffer:
        return CpuBuffer(array)

    def _unwrap(self, x: CpuBuffer) -> NDArray[Any]:
        return x._array


def _floats(values: NDArray[Any]) -> NDArray[np.float32]:
    return np.ascontiguousarray(values, np.float32)
