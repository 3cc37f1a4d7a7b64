"""Measures the gap between Inlaid and transformers at each stage, against its bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from torch import Tensor

from inlaid.verify.cases import Case

PIXEL_BOUND = 0.001  # After normalising, where one step of a byte is about 0.008 or more.
LEVEL_BOUND = 0.001  # One value in a thousand may lie on the boundary between two levels.
ROW_BOUNDS = {"fp32": 0.001, "int16": 0.05, "bf16": 0.05, "int8": 0.15}
LOGPROB_BOUND = 0.002
KL_BOUND = 0.01


@dataclass(frozen=True)
class StageResult:
    input: str
    stage: str
    measure: str
    gap: float  # Infinite if the shapes differ.
    bound: float
    detail: str

    @property
    def agrees(self) -> bool:
        return self.gap <= self.bound  # False for NaN.


def tokens(case: Case, ours: Sequence[int], theirs: Sequence[int]) -> StageResult:
    unequal = [(i, a, b) for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b]
    detail = f"{len(ours):,} tokens"
    if unequal:
        index, own, other = unequal[0]
        detail += f" against {len(theirs):,}; first at {index}, {own} against {other}"
    return StageResult(case.name, "tokens", "ids that differ", len(unequal), 0, detail)


def media(case: Case, ours: Tensor, theirs: Tensor) -> StageResult:
    if case.item and case.item.modality == "audio":
        return _measured(case, "features", "mean gap in levels", _mean, LEVEL_BOUND, ours, theirs)
    return _measured(case, "pixels", "largest gap", _largest, PIXEL_BOUND, ours, theirs)


def encoder(case: Case, ours: Tensor, theirs: Tensor, precision: str) -> StageResult:
    bound = ROW_BOUNDS[precision]
    return _measured(case, "encoder", "relative error", _relative, bound, ours, theirs)


def logits(case: Case, ours: Tensor, theirs: Tensor, exact: bool) -> StageResult:
    if exact:
        measure = "largest logprob gap"
        return _measured(case, "logits", measure, _largest, LOGPROB_BOUND, ours, theirs)
    return _measured(case, "logits", "mean KL", _kl, KL_BOUND, ours, theirs)


def _measured(
    case: Case,
    stage: str,
    measure: str,
    gap: Callable[[Tensor, Tensor], Tensor],
    bound: float,
    ours: Tensor,
    theirs: Tensor,
) -> StageResult:
    own, other = (" x ".join(map(str, values.shape)) for values in (ours, theirs))
    if own != other:
        return StageResult(case.name, stage, measure, math.inf, bound, f"{own} against {other}")
    return StageResult(
        case.name, stage, measure, float(gap(ours.float(), theirs.float())), bound, own
    )


def _largest(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours - theirs).abs().max()


def _mean(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours - theirs).abs().mean()


def _relative(ours: Tensor, theirs: Tensor) -> Tensor:
    """The mean of each row's relative error, so that a few large rows cannot hide the others."""
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)).mean()


def _kl(ours: Tensor, theirs: Tensor) -> Tensor:
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().clamp(min=0)
