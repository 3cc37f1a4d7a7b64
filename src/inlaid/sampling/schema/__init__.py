"""A caller's JSON schema: read within limits, relaxed to what llguidance enforces, and checked."""

from inlaid.sampling.schema.bound import Bound
from inlaid.sampling.schema.patterns import LONG_TEXT
from inlaid.sampling.schema.rehearsal import rehearse

__all__ = ["LONG_TEXT", "Bound", "rehearse"]
