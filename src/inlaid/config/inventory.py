"""Which models this machine has or could have, and whether they fit. It never uses the network."""

from dataclasses import dataclass

from inlaid.config.engine import EngineConfig
from inlaid.errors import CheckpointError
from inlaid.models.catalogue import ALSO_RUN, RECOMMENDED
from inlaid.scheduling.machine import available_memory
from inlaid.scheduling.memory import SHARE_OF_AVAILABLE
from inlaid.weights.hub import cached_models, offline


@dataclass(frozen=True)
class Entry:
    model: str
    recommended_for: str | None
    cached: bool
    size: int  # Bytes on disk, or to download.
    memory: int  # The least that it runs in.
    fits: bool
    abilities: list[str]
    input: list[str]
    has_run: bool  # Whether this project has run this very checkpoint.


def inventory() -> tuple[list[Entry], list[str]]:
    """The recommended models and the cached ones; and those cached that cannot run as they are."""
    sizes, entries, unusable = cached_models(), [], []
    for name in dict.fromkeys([*RECOMMENDED, *sorted(sizes)]):
        if name in sizes and (entry := _cached(name, sizes[name])):
            entries.append(entry)
        elif name in RECOMMENDED:
            entries.append(_listed(name))
        else:
            unusable.append(name)
    return entries, unusable


def _cached(name: str, size: int) -> Entry | None:
    try:
        with offline():
            config = EngineConfig(name)
            config.checkpoint.weight_files()
    except CheckpointError:
        return None
    listing = RECOMMENDED.get(name)
    return Entry(
        name,
        listing.job if listing else None,
        True,
        size,
        config.plan_within(0).total,
        config.plan.fits,
        list(listing.abilities) if listing else config.abilities,
        config.inputs,
        listing.has_run if listing else name in ALSO_RUN,
    )


def _listed(name: str) -> Entry:
    job, abilities, inputs, download, memory, has_run = RECOMMENDED[name]
    fits = memory << 20 <= SHARE_OF_AVAILABLE * available_memory()
    return Entry(
        name, job, False, download << 20, memory << 20, fits, [*abilities], [*inputs], has_run
    )
