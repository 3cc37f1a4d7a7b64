"""A handful of coarse ops: on the native kernels, in plain torch, and on Triton."""

from inlaid.ops.base import Ops
from inlaid.ops.paging import PAGE_TOKENS, pages_for
from inlaid.ops.sampling import Draw, Sampled
from inlaid.ops.selection import has_torch, instruction_sets, require_torch, select_backend
from inlaid.ops.types import (
    BYTES,
    CONTINUED,
    FRESH,
    Activation,
    AttentionMetadata,
    Buffer,
    Cache,
    CachePrecision,
    Codes,
    DeltaRule,
    ExactRows,
    Experts,
    Heads,
    Matrix,
    Norm,
    Precision,
    Rotation,
    unquantized,
)

__all__ = [
    "BYTES",
    "CONTINUED",
    "FRESH",
    "PAGE_TOKENS",
    "Activation",
    "AttentionMetadata",
    "Buffer",
    "Cache",
    "CachePrecision",
    "Codes",
    "DeltaRule",
    "Draw",
    "ExactRows",
    "Experts",
    "Heads",
    "Matrix",
    "Norm",
    "Ops",
    "Precision",
    "Rotation",
    "Sampled",
    "has_torch",
    "instruction_sets",
    "pages_for",
    "require_torch",
    "select_backend",
    "unquantized",
]
