"""`inlaid verify`"""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

from inlaid.cli import flags
from inlaid.cli.terminal import note, print_json, print_text
from inlaid.models import defaults

if TYPE_CHECKING:
    from inlaid.verify.stages import StageResult


@flags.with_flag_groups
def verify(
    files: Annotated[
        list[str] | None, Argument(help="By default, a made-up one of each kind.")
    ] = None,
    *,
    model: flags.Model = defaults.CHAT_MODEL,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
) -> None:
    """Compare a model with transformers, stage by stage. The exit status is 1 if they disagree."""
    from inlaid.ops import require_torch

    require_torch("verify")
    from inlaid.verify import compare

    media = [(path, media_flags.open(path)) for path in files or ()]
    stages = []
    for stage in compare(model, media, engine_flags.options(), asdict(media_flags), note):
        stages.append(stage)
        if not as_json:
            print_text(f"{_line(stage)}\n")
    failed = sum(not stage.agrees for stage in stages)
    if as_json:
        print_json({"model": model, "agrees": not failed, "stages": list(map(_facts, stages))})
    if failed:
        note(f"{failed} of {len(stages)} stages disagree with transformers.")
        raise Exit(1)
    note(f"All {len(stages)} stages agree with transformers.")


def _line(stage: "StageResult") -> str:
    verdict = "ok" if stage.agrees else "FAIL"
    name = stage.input if stage.input.isprintable() else ascii(stage.input)
    measured = f"{stage.measure} {stage.gap:.3g} (bound {stage.bound:g})"
    return f"{verdict:<5}{stage.stage:<9}{measured:<47} {name}: {stage.detail}"


def _facts(stage: "StageResult") -> dict[str, Any]:
    gap = stage.gap if math.isfinite(stage.gap) else None  # JSON has no infinity.
    return asdict(stage) | {"gap": gap, "agrees": stage.agrees}
