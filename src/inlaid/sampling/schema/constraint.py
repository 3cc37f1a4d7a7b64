"""One schema, with the three things that hold an answer to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from inlaid.sampling.params import ModelSchema
from inlaid.sampling.schema.checking import Checker
from inlaid.sampling.schema.normalizing import read_schema
from inlaid.sampling.schema.pitfalls import pitfalls_for
from inlaid.sampling.schema.relaxing import Relaxed, relax
from inlaid.sampling.schema.sets import SetGuard


@dataclass(frozen=True)
class Constraint:
    function: str | None  # The function whose arguments it binds; None for the answer's text.
    relaxed: Relaxed  # What the grammar enforces.
    sets: SetGuard | None  # Enforces `uniqueItems`. Each answer takes a copy.
    checker: Checker | None  # Checks the finished answer for the rest.

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        function: str | None = None,
        opening: str = "",
        is_json: bool = True,
    ) -> Self:
        """`opening` is the text of a call that stands just before its arguments. Unless those are
        written as JSON, the grammar follows only the schema's outline."""
        relaxed = relax(schema := read_schema(given))
        sets = SetGuard(schema, opening) if relaxed.has_sets and is_json else None
        # A pydantic class validates the answer itself, so nothing needs guessing.
        known = {} if isinstance(given, ModelSchema) else pitfalls_for(given)
        pitfalls = {key: known[key] for key in relaxed.pitfalls & known.keys()}
        checker = (
            Checker(schema, pitfalls) if pitfalls or not (relaxed.is_exact and is_json) else None
        )
        return cls(function, relaxed, sets, checker)
