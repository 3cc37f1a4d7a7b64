"""All that is settled about a model before its weights are fetched."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from inlaid.config import placement
from inlaid.config.adapters import Adapters, LoraOption
from inlaid.config.weight_cache import weight_cache_for
from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.models import EncoderModel, Model, identify
from inlaid.ops import (
    BYTES,
    CachePrecision,
    Ops,
    Precision,
    instruction_sets,
    require_torch,
    select_backend,
)
from inlaid.scheduling.machine import default_threads
from inlaid.scheduling.memory import format_size, plan_memory, plan_within
from inlaid.weights import Manifest, Share, Weights, load, survey
from inlaid.weights.quantized import scheme_of

if TYPE_CHECKING:
    from inlaid.weights.cache import WeightCache

MAX_THREADS = 1024


class EngineConfig:
    """The checked options, the back end, the family and the memory plan of one engine."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        precision: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        memory: int | str | None = None,
        processor_options: Mapping[str, Any] | None = None,
        lora: LoraOption = None,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        process: int = 0,
        *,
        speculate: bool = True,
        kv_precision: str = "auto",
    ) -> None:
        if precision not in ("auto", *BYTES):
            raise InputError(f"precision must be auto, {', '.join(BYTES)}; not {precision!r}")
        if not isinstance(speculate, bool):
            raise InputError(f"speculate must be True or False, not {speculate!r:.40}")
        options, degrees = dict(processor_options or {}), (tensor_parallel, pipeline_parallel)
        self._processor_options = options
        # A worker process calls this with its number, to make its own config.
        given = model, precision, device, threads, memory, options, lora, *degrees
        self.recipe = partial(EngineConfig, *given, speculate=speculate, kv_precision=kv_precision)
        self.share = share = placement.read_share(*degrees, process)
        self.is_divided = share.processes > 1
        self.threads = placement.threads_for(share, choose_threads(threads))
        self.ops = select_backend(placement.device_for(share, device), self.threads)
        # Drafts are exact only where a row's result is the same in any step. That holds on the
        # kernels, unless three or more processes add up their shares, in an order that varies.
        self.speculates = speculate and self.ops.name in instruction_sets() and share.ranks <= 2
        self.kv_precision = _cache_precision(self.ops, kv_precision)
        self.checkpoint, family = identify(model)
        self.adapters = Adapters(lora)
        if family.is_compiled and (self.adapters or self.is_divided):
            raise InputError("an NPU package runs as it was compiled: in one process, without lora")
        self._scheme = scheme_of(self.checkpoint)
        self.precisions = {
            part: _precision_for(self.ops, part, precision, preferred)
            for part, preferred in family.precisions.items()
        }
        try:
            self.family = family(self.checkpoint, options)
            self.family.may_draft = self.speculates and not self.is_divided
            if self.family.uses_torch or self.is_divided:
                require_torch(f"the family {family.__name__}")
                self.ops = self.ops.with_tensors()
            outline, self.manifest = self._survey(Share())
            self.spec, self.choices = outline.spec, outline.spec.choices
            self._has_draft_head = isinstance(outline, Model) and bool(outline.decoder.draft_head)
            weights = self.manifest.nbytes
            if self.is_divided:
                decoder = outline.decoder.config if isinstance(outline, Model) else None
                placement.require_divisible(decoder, share)
                firsts = range(0, share.processes, share.ranks)
                surveys = [self._survey(replace(share, process=first)) for first in firsts]
                outline, weights = surveys[0][0], max(manifest.nbytes for _, manifest in surveys)
            weights += self.adapters.nbytes
            mapped = cache.mapped_by_other_models() if (cache := self._weight_cache(share)) else 0
            self.plan = plan_memory(outline, weights, memory, placement.neighbours(share), mapped)
            self.plan_within = partial(plan_within, outline, weights)  # For another budget.
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
            changed = " with these processor_options" if processor_options else ""
            raise CheckpointError(
                f"the config of model {self.checkpoint.name!r} cannot be used{changed}: {cause}"
            ) from error
        if self.adapters.named and "generate" not in self.abilities:
            raise InputError("only chat and generate choose an adapter; give one path, to merge it")

    @property
    def abilities(self) -> list[str]:
        with_tokens = self.family.abilities if self.choices else ()
        pooled = {"embed": self.family.embedding, "rerank": self.family.reranking}
        return [*with_tokens, *(ability for ability, recipe in pooled.items() if recipe)]

    @property
    def inputs(self) -> list[str]:
        return ["text", *self.family.processor.placeholders]

    def require(self, ability: str) -> None:
        if ability not in self.abilities:
            raise InputError(
                f"model {self.checkpoint.name!r} cannot {ability}, it can only: "
                f"{', '.join(self.abilities)}; choose another model"
            )

    def require_fit(self) -> None:
        if not (plan := self.plan).fits:
            raise CheckpointError(
                f"model {self.checkpoint.name!r} needs {format_size(plan.total)} of memory "
                f"({format_size(plan.weights)} for weights), but the budget is "
                f"{format_size(plan.budget)}; raise memory, or use a smaller model or precision"
            )

    def revision(self) -> str:
        """A stamp that changes whenever the weights may have changed."""
        merged = self.adapters.merged
        return self.checkpoint.revision() + (merged.stamp() if merged else "")

    def load(self, share: Share | None = None) -> Model | EncoderModel:
        family = self.family
        if family.is_compiled:
            return family.load(self.ops)
        share = share or self.share
        build, cache = partial(self._build, share), self._weight_cache(share)
        surveyed = None if self.is_divided else self.manifest  # The manifest is of the whole.
        return load(
            build, self.ops, self.precisions, self.checkpoint, family.rename, None, surveyed, cache
        )

    def _weight_cache(self, share: Share) -> "WeightCache | None":
        """Every option that reaches the family or `_build` has to be listed here."""
        options = self.precisions, self.kv_precision, self._processor_options
        asked = *options, [*self.adapters.named], share.ranks, share.stages, self._has_draft_head
        logs, size = [self.checkpoint.log, *self.adapters.logs], self.manifest.nbytes
        cache = weight_cache_for(self.family, self.ops, size, logs, asked, self.threads)
        return cache and replace(cache, process=share.process)

    def _survey(self, share: Share) -> tuple[Model | EncoderModel, Manifest]:
        return survey(partial(self._build, share), self.ops, self.precisions, self._scheme)

    def _build(self, share: Share, weights: Weights) -> Model | EncoderModel:
        weights = replace(weights, share=share, kv_precision=self.kv_precision)
        model = self.family.build(self.adapters.applied(weights))
        if self.family.uses_torch:
            from inlaid.compat.tensors import with_tensor_positions

            with_tensor_positions(model)
        return model


def choose_threads(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return threads


def _cache_precision(ops: Ops, asked: str) -> CachePrecision | None:
    for precision in ops.cache_precisions:
        if precision == asked:
            return precision
    if asked != "auto":
        listed = ", ".join(sorted(ops.cache_precisions))
        raise InputError(f"on {ops.name}, kv_precision must be auto, {listed}; not {asked!r:.40}")
    return None


def _precision_for(ops: Ops, part: str, asked: str, preferred: Precision) -> Precision:
    """The precision of one part. Only the decoder, with nearly all the weights, takes int4."""
    if asked == "int16" and asked not in ops.fast_precisions:
        raise InputError(f"int16 needs the CPU's kernels; on {ops.name}, choose bf16")
    preferred = ops.half if preferred == "bf16" else preferred
    for precision in BYTES:
        if precision == asked and (precision != "int4" or part == "decoder"):
            return precision
    return preferred if preferred in ops.fast_precisions else ops.fast_precisions[0]
