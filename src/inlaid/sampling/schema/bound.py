"""One schema, with all that holds an answer to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from inlaid.sampling.schema.checking import Checker
from inlaid.sampling.schema.reading import read_schema
from inlaid.sampling.schema.relaxing import Relaxed, relax
from inlaid.sampling.schema.sets import SetGuard


@dataclass(frozen=True)
class Bound:
    function: str | None  # Whose arguments the schema binds; None for the answer's text.
    relaxed: Relaxed
    sets: SetGuard | None  # At the start of an answer.
    checker: Checker | None

    @classmethod
    def of(cls, given: Mapping[str, Any], function: str | None = None, opening: str = "") -> Self:
        """`opening` is what a call says just before its arguments."""
        relaxed = relax(schema := read_schema(given))
        sets = SetGuard(schema, opening) if relaxed.has_sets else None
        return cls(function, relaxed, sets, None if relaxed.is_exact else Checker(schema))
