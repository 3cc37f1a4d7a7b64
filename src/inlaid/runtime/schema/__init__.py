"""A caller's JSON schema: read within limits, relaxed to what llguidance enforces, and checked."""

from inlaid.runtime.schema.bound import Bound
from inlaid.runtime.schema.patterns import LONG_TEXT
from inlaid.runtime.schema.rehearsal import rehearse

__all__ = ["LONG_TEXT", "Bound", "rehearse"]
