"""A caller's JSON schema: read within limits, relaxed to what llguidance enforces, and checked."""

from inlaid.sampling.schema.constraint import Constraint
from inlaid.sampling.schema.normalizing import check_size
from inlaid.sampling.schema.patterns import LONG_TEXT
from inlaid.sampling.schema.rehearsal import rehearse

__all__ = ["LONG_TEXT", "Constraint", "check_size", "rehearse"]
