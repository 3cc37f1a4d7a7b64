"""The ops on an NVIDIA GPU. Products and norms are torch's; whatever must follow a page table, a
slot or a router's choice is a Triton kernel, so that the host never waits inside a step."""

from collections.abc import Callable
from typing import cast
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.ops.gpu import attention, caching, convolution, mixture, recurrence
from inlaid.ops.gpu.graph import Graph
from inlaid.ops.gpu.metadata import DeviceMetadata
from inlaid.ops.portable import ACTIVATIONS, TorchOps
from inlaid.ops.types import AttentionMetadata, Cache, DeltaRule, Experts, Norm, Rotation


class GpuOps(TorchOps):
    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        super().__init__(device, threads)
        self.name = f"triton ({device})"
        self._banks: WeakKeyDictionary[Experts[Tensor], list[mixture.Bank]] = WeakKeyDictionary()
        self._waits = False  # Whether a step has waited on the host, which no graph can hold.

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        if norm.centered:
            return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        x = F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        return x if norm.bias is None else x + norm.bias

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Experts[Tensor],
        *,
        norm: Norm[Tensor] | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if experts not in self._banks:
            sides = experts.up, experts.down
            fits = all(map(mixture.Bank.takes, sides))
            self._banks[experts] = [mixture.Bank(side) for side in sides] if fits else []
        if not self._banks[experts]:
            self._waits = True
            return super().experts(x, logits, experts, norm=norm, residual=residual)
        ups, downs = self._banks[experts]
        routes = mixture.route(logits, experts)
        gate, up = ups.multiply(self.norm(x, norm) if norm else x, routes).chunk(2, dim=1)
        products = downs.multiply(ACTIVATIONS[experts.activation](gate) * up, routes)
        y = (products.view(*routes.shares.shape, -1) * routes.shares[..., None]).sum(1)
        return y if residual is None else y + residual

    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        state: Tensor,
        metadata: AttentionMetadata,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = convolution.convolve(x, weights, state, cast(DeviceMetadata, metadata))
        return y if residual is None else y + residual

    def delta_rule(
        self, x: Tensor, gates: Tensor, rule: DeltaRule[Tensor], state: Tensor, slots: Tensor
    ) -> Tensor:
        heads = self.norm(recurrence.delta_rule(x, gates, rule, state, slots), rule.norm)
        return heads.flatten(1) * F.silu(x[:, rule.channels :])

    def new_metadata(self) -> AttentionMetadata:
        return DeviceMetadata(self.device)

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
        def by_head(x: Tensor, norm: Norm[Tensor]) -> Tensor:
            return self.norm(x.unflatten(1, (-1, cache.heads.size)), norm).flatten(1)

        if q is not None and q_norm:
            q.copy_(by_head(q, q_norm))
        k = by_head(k, k_norm) if k_norm else k
        caching.write(
            q if rotation else None, k, v, cache, cast(DeviceMetadata, metadata), rotation
        )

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
        own = cast(DeviceMetadata, metadata)
        if ahead is not None:  # Only in a prompt, so no graph is lost.
            (slots := super().new_metadata()).assign(*own.assigned)
            return super().attend(q, cache, slots, scale=scale, window=window, ahead=ahead)
        return attention.attend(q, cache, own, scale, causal, window or 0, bias, gain)

    def scores(
        self,
        q: Tensor,
        cache: Cache,
        metadata: AttentionMetadata,
        head: int,
        keys: int,
        scale: float,
    ) -> Tensor:
        (slots := super().new_metadata()).assign(*cast(DeviceMetadata, metadata).assigned)
        return super().scores(q, cache, slots, head, keys, scale)

    def on_host(self, call: Callable[[], None]) -> None:
        self._waits = True
        call()

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = Graph(step, self.device)
        return lambda: step() if self._waits else graph()
