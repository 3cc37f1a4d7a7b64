"""All that is settled about a model before its weights are fetched."""

import os
from collections.abc import Mapping
from typing import Any

from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.models import Family, Model, family_of
from inlaid.models.jina.compiled import CompiledJina
from inlaid.npu import PackageFiles, is_package
from inlaid.ops import BYTES, Ops, Precision, select_ops
from inlaid.runtime.machine import default_threads
from inlaid.runtime.memory import format_size, plan_memory
from inlaid.weights import Checkpoint, load, survey

MAX_THREADS = 1024


class Blueprint:
    def __init__(
        self,
        model: str | os.PathLike[str],
        precision: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        memory: int | str | None = None,
        processor_options: Mapping[str, Any] | None = None,
    ) -> None:
        if precision not in ("auto", *BYTES):
            raise InputError(f"precision must be auto, {', '.join(BYTES)}; not {precision!r}")
        self.threads = choose_threads(threads)
        self.ops = select_ops(device, self.threads)
        self.checkpoint, family = _identify(model)
        self.precisions = {
            part: _precision_for(self.ops, part, precision, preferred)
            for part, preferred in family.precisions.items()
        }
        try:
            self.family = family(self.checkpoint, processor_options or {})
            outline, self.manifest = survey(self.family.build, self.ops, self.precisions)
            self.config, self.choices = outline.decoder.config, outline.decoder.choices
            self.plan = plan_memory(outline, self.manifest.nbytes, memory)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
            given = " with these processor_options" if processor_options else ""
            raise CheckpointError(
                f"the config of model {self.checkpoint.name!r} cannot be used{given}: {cause}"
            ) from error

    @property
    def abilities(self) -> list[str]:
        with_tokens = self.family.abilities if self.choices else ()
        return [*with_tokens, *(["embed"] if self.family.embedding else [])]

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

    def load(self) -> Model:
        family = self.family
        if isinstance(family, CompiledJina):
            return family.load(self.ops)
        return load(family.build, self.ops, self.precisions, self.checkpoint, family.rename)


def _identify(model: str | os.PathLike[str]) -> tuple[Checkpoint, type[Family]]:
    if is_package(model):
        return PackageFiles(model), CompiledJina
    checkpoint = Checkpoint(model)
    return checkpoint, family_of(checkpoint)


def choose_threads(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return threads


def _precision_for(ops: Ops, part: str, asked: str, preferred: Precision) -> Precision:
    """int4 is for the decoder alone, which holds nearly all the weights."""
    for precision in BYTES:
        if precision == asked and (precision != "int4" or part == "decoder"):
            return precision
    return preferred if preferred in ops.fast_precisions else ops.fast_precisions[0]
