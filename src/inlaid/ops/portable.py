"""The ops in plain torch, for any device: the definition that the native kernels are held to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from inlaid.ops.base import Ops
from inlaid.ops.delta_rule import delta_rule
from inlaid.ops.paging import PAGE_TOKENS
from inlaid.ops.rounding import Nibbles, Ranges, quantize, quantize_int4, quantize_int16
from inlaid.ops.transfer import as_array, as_tensor, upload
from inlaid.ops.types import (
    Activation,
    AttentionMetadata,
    Cache,
    CachePrecision,
    Codes,
    DeltaRule,
    Experts,
    Heads,
    Matrix,
    Norm,
    Precision,
    Rotation,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def float_type(precision: Precision | CachePrecision) -> torch.dtype:
    return torch.float32 if precision == "fp32" else torch.bfloat16


class Packed(NamedTuple):
    weight: Tensor | Nibbles
    scales: Tensor | None
    bias: Tensor | None


class SlotMetadata:
    """A token's slot is its row in the cache tensor."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def assign(
        self, counts: Sequence[int], lengths: Sequence[int], pages: Sequence[Sequence[int]], /
    ) -> None:
        self.counts = list(counts)
        self.slots = [
            (torch.tensor(table)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS))
            .flatten()[:length]
            .to(self.device)
            for table, length in zip(pages, lengths, strict=True)
        ]
        self.new_slots = torch.cat([s[-n:] for s, n in zip(self.slots, counts, strict=True)])

    def sequences(self) -> Iterator[tuple[slice, Tensor]]:
        start = 0
        for count, slots in zip(self.counts, self.slots, strict=True):
            yield slice(start, start + count), slots
            start += count


class TorchOps(Ops[Tensor]):
    ranges = Ranges()

    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        self.name = f"torch ({device})"
        self.device = device
        self.fast_precisions = ("fp32",) if device.type == "cpu" else ("bf16", "fp32")
        self._threads = threads

    def with_tensors(self) -> "TorchOps":
        return self

    def enter_thread(self) -> None:
        if self._threads:
            torch.set_num_threads(self._threads)

    def free_memory(self) -> int | None:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else None

    def upload(self, values: NDArray[Any] | Tensor) -> Tensor:
        return upload(values, self.device)

    def download(self, x: Tensor) -> NDArray[Any]:
        return as_array(x.cpu())

    def placeholder(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        return torch.empty(shape, dtype=as_tensor(np.empty(0, dtype)).dtype, device="meta")

    def pack(
        self, shape: Matrix, blocks: Iterable[NDArray[Any]], bias: NDArray[Any] | None = None
    ) -> Matrix:
        dtype = torch.bfloat16 if shape.precision == "bf16" else torch.float32
        rows = (as_tensor(block).to(self.device, dtype) for block in blocks)
        if shape.precision == "int4":
            fitted = (quantize_int4(block, self.ranges.int4_in_groups) for block in rows)
            fits, units = zip(*fitted, strict=True)
            return self._packed(shape, Nibbles.joined(fits), torch.cat(units).T, bias)
        if shape.precision in ("int8", "int16"):
            in_int8 = partial(quantize, limits=self.ranges.weights, rotation=self.ranges.rotation)
            parts = map(in_int8 if shape.precision == "int8" else quantize_int16, rows)
            weight, scales = (torch.cat(column) for column in zip(*parts, strict=True))
            return self._packed(shape, weight, scales.T, bias)
        return self._packed(shape, torch.cat(list(rows)), None, bias)

    def pack_codes(
        self, shape: Matrix, blocks: Iterable[Codes], bias: NDArray[Any] | None = None
    ) -> Matrix:
        parts = [Nibbles.of(block, self.device) for block in blocks]
        return self._packed(shape, Nibbles.joined(parts), None, bias)

    def _packed(
        self,
        shape: Matrix,
        weight: Tensor | Nibbles,
        scales: Tensor | None,
        bias: NDArray[Any] | None,
    ) -> Matrix:
        biases = None if bias is None else as_tensor(bias).to(self.device, torch.float32)
        return replace(shape, packed=Packed(weight, scales, biases))

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def zeros(self, *shape: int) -> Tensor:
        return self.empty(*shape).zero_()

    def clone(self, x: Tensor) -> Tensor:
        return x.clone()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows).float()

    def scatter(self, target: Tensor, rows: Tensor, source: Tensor) -> None:
        target[rows] = source

    def concatenate(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        return torch.cat(list(parts), dim)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def gate(self, x: Tensor, y: Tensor, residual: Tensor | None = None) -> Tensor:
        return x * y.sigmoid() if residual is None else x * y.sigmoid() + residual

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        if norm.centered:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm[Tensor] | None = None,
        activation: Activation = "none",
        residual: Tensor | None = None,
        addend: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> Tensor:
        addend = self._updated(x, matrix, norm, addend)
        weight, scales, bias = matrix.packed
        if isinstance(weight, Nibbles):
            weight = weight.decoded()
        if matrix.precision == "int4" and not self.ranges.int4_in_groups:
            weight = (weight + 0.5).floor()
        if norm:
            x = self.norm(x, norm)
        if scales is not None:
            if matrix.precision == "int4":
                x, row_scales = quantize(x, self.ranges.int4_inputs)
            elif matrix.precision == "int16":
                x, row_scales = quantize_int16(x)
            else:
                x, row_scales = quantize(x, self.ranges.inputs, self.ranges.rotation)
            y = F.linear(x.float(), weight.float()) * row_scales * scales
        else:
            dtype = float_type(matrix.precision)
            y = F.linear(x.to(dtype), weight.to(dtype)).float()
        if bias is not None:
            y += bias
        if addend is not None:
            y += addend
        if matrix.gated:
            gate, up = y.chunk(2, dim=1)
            y = ACTIVATIONS[activation](gate) * up
        else:
            y = ACTIVATIONS[activation](y)
        if factor is not None:
            y *= factor
        return y if residual is None else y + residual

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Experts[Tensor],
        *,
        norm: Norm[Tensor] | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        scores = logits.sigmoid() if experts.scores == "sigmoid" else logits.softmax(1)
        routed = len(experts.up) - experts.shared
        ranks = scores[:, :routed] + (0 if experts.bias is None else experts.bias)
        shared = torch.arange(routed, len(experts.up), device=self.device).expand(len(x), -1)
        choices = torch.cat([ranks.topk(experts.chosen).indices, shared], dim=1)
        weights = scores.gather(1, choices)
        weights *= experts.scale / weights.sum(1, keepdim=True).clamp(min=1e-12)

        products = x.new_empty(*choices.shape, experts.down[0].outputs)
        for expert in choices.unique().tolist():
            rows, slots = torch.where(choices == expert)
            up, down = experts.up[expert], experts.down[expert]
            products[rows, slots] = self.mlp(
                x[rows], up, down, norm=norm, activation=experts.activation
            )
        y = (products * weights[..., None]).sum(1)
        return y if residual is None else y + residual

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        state: Tensor,
        metadata: AttentionMetadata,
        residual: Tensor | None = None,
    ) -> Tensor:
        kept, outputs = len(weights) - 1, []
        for rows, slots in cast(SlotMetadata, metadata).sequences():
            index = torch.arange(len(slots), device=self.device)
            places = slots // PAGE_TOKENS * kept + index % kept
            start = len(slots) - (rows.stop - rows.start)
            past = state[places[max(0, start - kept) : start]]
            inputs = torch.cat([F.pad(past, (0, 0, kept - len(past), 0)), x[rows]])
            outputs.append(x[rows] + (inputs.unfold(0, kept + 1, 1) * weights.T).sum(2))
            page_ends = ((index // PAGE_TOKENS + 1) * PAGE_TOKENS).clamp(max=len(slots))
            last = (page_ends - index <= kept)[start:]
            state[places[start:][last]] = x[rows][last]
        y = torch.cat(outputs)
        return y if residual is None else y + residual

    def delta_rule(
        self, x: Tensor, gates: Tensor, rule: DeltaRule[Tensor], state: Tensor, slots: Tensor
    ) -> Tensor:
        heads = self.norm(
            delta_rule(x, gates, rule, state, self.download(slots).tolist()), rule.norm
        )
        return heads.flatten(1) * F.silu(x[:, rule.channels :])

    def new_cache(self, heads: Heads, pages: int) -> Cache:
        shape = (2, pages * PAGE_TOKENS, heads.number, heads.size)
        dtype = float_type(heads.precision)
        return Cache(heads, torch.empty(shape, dtype=dtype, device=self.device))

    def new_metadata(self) -> AttentionMetadata:
        return SlotMetadata(self.device)

    def write_cache(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor,
        cache: Cache,
        metadata: AttentionMetadata,
        *,
        rotation: Rotation[Tensor] | None = None,
        q_norm: Norm[Tensor] | None = None,
        k_norm: Norm[Tensor] | None = None,
    ) -> None:
        size = cache.heads.size
        if q is not None:
            q.copy_(self._heads(q, size, q_norm, rotation).flatten(1))
        fresh = torch.stack([self._heads(k, size, k_norm, rotation), v.unflatten(1, (-1, size))])
        cache.packed[:, cast(SlotMetadata, metadata).new_slots] = fresh.to(cache.packed.dtype)

    def position(
        self, q: Tensor, rotation: Rotation[Tensor], norm: Norm[Tensor] | None = None
    ) -> None:
        q.copy_(self._heads(q, 2 * rotation.cos.shape[1], norm, rotation).flatten(1))

    def _heads(
        self, x: Tensor, size: int, norm: Norm[Tensor] | None, rotation: Rotation[Tensor] | None
    ) -> Tensor:
        x = x.unflatten(1, (-1, size))
        if norm:
            x = self.norm(x, norm)
        if rotation:
            cos, sin = rotation.cos[:, None], rotation.sin[:, None]
            a, b = x.chunk(2, dim=-1)
            x = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        return x

    def attend(
        self,
        q: Tensor,
        cache: Cache,
        metadata: AttentionMetadata,
        *,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        bias: Tensor | None = None,
        gain: Tensor | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        dtype = cache.packed.dtype
        if gain is not None:
            q, bias = q * gain, None if bias is None else bias * gain
        queries = q.unflatten(1, (-1, cache.heads.size)).transpose(0, 1).to(dtype)
        outputs = []
        for rows, slots in cast(SlotMetadata, metadata).sequences():
            if window:  # Pages before the window may have been given away.
                slots = slots[rows.start - rows.stop - window + 1 :]
            keys, values = cache.packed[:, slots].transpose(1, 2)  # [heads, tokens, size]
            mask, index = None, torch.arange(len(slots), device=self.device)
            if causal or bias is not None:
                distance = index[rows.start - rows.stop :, None] - index  # [rows, tokens]
            if causal:
                nearest = 0 if ahead is None else -ahead[rows]
                mask = (distance >= nearest) & (distance < (window or len(slots)))
                if bias is not None:
                    table = F.pad(bias[rows].unflatten(1, (len(queries), -1)), (0, 1))
                    column = distance.clamp(0, table.shape[2] - 1).expand(len(queries), -1, -1)
                    added = table.transpose(0, 1).gather(2, column)
                    mask = added.masked_fill(~mask, -torch.inf).to(dtype)
            elif bias is not None:
                table = F.pad(bias.view(len(queries), -1), (1, 1))
                column = (distance + table.shape[1] // 2).clamp(0, table.shape[1] - 1)
                mask = table[:, column].to(dtype)
            mixed = F.scaled_dot_product_attention(
                queries[None, :, rows], keys[None], values[None], mask, scale=scale, enable_gqa=True
            )
            outputs.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).float()

    def scores(
        self,
        q: Tensor,
        cache: Cache,
        metadata: AttentionMetadata,
        head: int,
        keys: int,
        scale: float,
    ) -> Tensor:
        queries = q.unflatten(1, (-1, cache.heads.size))
        stored = cache.packed[0, :, head * cache.heads.number // queries.shape[1]]
        sequences = cast(SlotMetadata, metadata).sequences()
        return scale * torch.cat([queries[r, head] @ stored[s].float().T for r, s in sequences])
