"""`inlaid models` and `inlaid pull`"""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit

from inlaid.cli import flags
from inlaid.cli.serve import DEFAULT_MODELS
from inlaid.cli.terminal import note, note_skipped, print_json, print_row, print_text, progress_bar
from inlaid.errors import CheckpointError

HEADINGS = ("MODEL", "FOR", "SIZE", "CACHED", "MEMORY", "FITS", "HAS RUN", "TAKES", "CAN")


def models(as_json: flags.AsJson = False) -> None:
    """List the recommended models and the cached ones, without using the network."""
    from inlaid.config.inventory import inventory
    from inlaid.scheduling.memory import format_size

    entries, unusable = inventory()
    if as_json:
        print_json({"models": list(map(asdict, entries)), "unusable": unusable})
        return

    def answer(truth: bool) -> str:
        return "yes" if truth else "no"

    rows: list[tuple[str, ...]] = [HEADINGS]
    rows += [
        (
            *(entry.model, entry.recommended_for or "-"),
            *(format_size(entry.size), answer(entry.cached)),
            *(format_size(entry.memory), answer(entry.fits), answer(entry.has_run)),
            *(",".join(entry.input), ",".join(entry.abilities)),
        )
        for entry in entries
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_text("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
    if not all(entry.has_run for entry in entries):
        note("HAS RUN means on these real weights. For the others, `inlaid verify` measures int8.")
    if unusable:
        note(f"Cached, but incomplete or of another architecture: {', '.join(unusable)}")


def pull(
    models: Annotated[
        list[str] | None, Argument(help="Hub ids. With none, the default models.")
    ] = None,
) -> None:
    """Fetch models now, so that they run later without the network."""
    from inlaid.config import EngineConfig
    from inlaid.scheduling.memory import format_size

    has_failed = False
    for name in models or DEFAULT_MODELS:
        try:
            with progress_bar():
                size = EngineConfig(name, device="cpu").checkpoint.fetch_all()
        except CheckpointError as error:
            if len(models or DEFAULT_MODELS) == 1:
                raise
            note_skipped(error)
            has_failed = True
        else:
            print_row(name, format_size(size))
    raise Exit(has_failed)
