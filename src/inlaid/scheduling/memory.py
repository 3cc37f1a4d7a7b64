"""Divides a memory budget between weights, working space and caches, before anything is loaded."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from inlaid.errors import InputError
from inlaid.models import EncoderModel, Model
from inlaid.ops.paging import PAGE_TOKENS, pages_for
from inlaid.scheduling.machine import available_memory
from inlaid.scheduling.scheduler import MAX_RUNNING, STEP_TOKENS
from inlaid.scheduling.snapshots import Snapshots
from inlaid.scheduling.windows import Windows

SHARE_OF_AVAILABLE = 0.85
# Unless given a budget to fill, the cache stops at this or at the model's context, if that is more.
DEFAULT_CACHE_TOKENS = 16_384
# With less than this, or than its whole context, a model is not worth loading.
MIN_CACHE_TOKENS = 512
MEDIA_CACHE_BYTES = 64 << 20


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes, on top of Python and of media that is being decoded."""

    budget: int
    weights: int
    working: int
    media_cache: int
    encoder_cache: int
    kv_cache: int
    sequences: int  # That may run at once.
    pages: int
    context: int  # The model's own, unless the cache holds less.

    @property
    def total(self) -> int:
        return self.weights + self.working + self.media_cache + self.encoder_cache + self.kv_cache

    @property
    def fits(self) -> bool:
        return self.total <= self.budget


def plan_memory(
    model: Model | EncoderModel,
    weights: int,
    memory: int | str | None,
    processes: int = 1,
    mapped: int = 0,
) -> MemoryPlan:
    """If the model does not fit, the plan is the least that it would need. Where several
    `processes` on this machine hold the model, the plan is for the fullest of them. `mapped` is
    as in `available_memory`."""
    if memory is not None:
        return plan_within(model, weights, parse_size(memory), fill=True)
    if (free := model.ops.free_memory()) is None:
        free = available_memory(mapped) // processes
    return plan_within(model, weights, int(free * SHARE_OF_AVAILABLE))


def plan_within(
    model: Model | EncoderModel, weights: int, budget: int, fill: bool = False
) -> MemoryPlan:
    """With `fill`, the caches take all that is left; otherwise they stop at their default size."""

    def plan(span: int) -> MemoryPlan:
        return _divide(model, weights, budget, span, fill)

    # No span is longer than the context, so working space for a longer one would be wasted.
    spans = range(model.spec.context)
    return plan(bisect_left(spans, True, key=lambda span: plan(span).context <= span))


def share_budget(
    planners: Sequence[Callable[[int], MemoryPlan]], budget: int, later: int = 0
) -> list[MemoryPlan]:
    """One plan for each model, from the function that plans it within a given budget.

    Each gets the least that it needs, and an equal share of the rest. What one does not want goes
    to the others, and a share is left for each of the `later` models that are not known yet.
    """
    plans = [planner(0) for planner in planners]
    spare = max(0, budget - sum(plan.total for plan in plans))
    wants = [planner(budget).total - p.total for planner, p in zip(planners, plans, strict=True)]
    for done, index in enumerate(sorted(range(len(plans)), key=wants.__getitem__)):
        least = plans[index]
        allowance = least.total + spare // (len(plans) + later - done)
        plan = planners[index](allowance)
        plans[index] = plan if plan.fits else replace(least, budget=allowance)
        spare -= plans[index].total - least.total
    return plans


def _divide(
    model: Model | EncoderModel, weights: int, budget: int, span: int, fill: bool
) -> MemoryPlan:
    """The plan with working space for `span` tokens at once, in an encoder or an unsplit step."""
    spec = model.spec
    state, step_tokens = spec.state, STEP_TOKENS + spec.two_way_tokens
    working = max((encoder.working_bytes(span) for encoder in model.encoders.values()), default=0)
    if isinstance(model, Model):
        # An encode pauses while the decoder steps, so both hold their activations at once.
        step = step_tokens if spec.causal else max(STEP_TOKENS, span)
        working += model.decoder.working_bytes(step, MAX_RUNNING)
        working += model.speaker.working_bytes() if model.speaker else 0

    spare = max(0, budget - weights - working)
    media_cache = min(MEDIA_CACHE_BYTES, spare // 8) if model.encoders else 0

    # Windows and recurrent state get room for as many sequences as half of what is left will hold.
    sizes = {
        n: state.window_page_bytes * Windows.pages_needed(state.window, n, step_tokens)
        + state.slot_bytes * Snapshots.slots_needed(n)
        for n in range(1, MAX_RUNNING + 1)
    }
    sequences = max((n for n, size in sizes.items() if size <= spare // 2), default=1)

    # The encoder cache has a row for each token of the KV cache.
    kv_page = spec.state.page_bytes
    encoder_page = PAGE_TOKENS * spec.width * 4 if model.encoders else 0
    context = spec.context
    pages = (spare - media_cache - sizes[sequences]) // max(1, kv_page + encoder_page)
    most = MAX_RUNNING * context if fill else max(context, DEFAULT_CACHE_TOKENS)
    least = min(context, spec.state.text_start + MIN_CACHE_TOKENS)
    pages = max(min(pages, pages_for(most)), pages_for(least))
    return MemoryPlan(
        budget=budget,
        weights=weights,
        working=working,
        media_cache=media_cache,
        encoder_cache=pages * encoder_page,
        kv_cache=pages * kv_page + sizes[sequences],
        sequences=sequences,
        pages=pages,
        context=min(context, pages * PAGE_TOKENS),
    )


def parse_size(size: int | str, name: str = "memory") -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise InputError(f"{name}={size!r} is not a size; give bytes, or text such as '4GiB'")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
