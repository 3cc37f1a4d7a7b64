"""From a file of requests to a file of results, going on from wherever that ends."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from inlaid import progress
from inlaid.batch.answerer import Answerer
from inlaid.batch.backlog import Backlog
from inlaid.batch.cluster import connected
from inlaid.batch.lines import ROUTES, BadLine, Json
from inlaid.batch.results import Results
from inlaid.errors import InputError
from inlaid.server.settings import Settings


class Tally(NamedTuple):
    total: int
    earlier: int  # That had a row at the start.
    failed: int
    first_failure: str


def run(requests: Path, out: Path, settings: Settings, ray_address: str | None) -> Tally:
    """Without `settings.models`, the first request of each kind names its own or gets a default."""
    backlog = Backlog(requests, settings.max_body, settings.models)
    with closing(Results(out, backlog)) as results:
        earlier, report = backlog.total - backlog.left, progress.listener.get()
        named = _vet(backlog, results, settings.defaults) if backlog.left else []
        settings = replace(settings, models=settings.models or named)
        if backlog.left:
            with closing(_answer(backlog, settings, ray_address)) as outcomes:
                for number, outcome in outcomes:
                    results.append(number, outcome)
                    done = backlog.total - backlog.left
                    report(f"Answered {done:,} of {backlog.total:,}", done, backlog.total)
    if backlog.left:
        raise InputError(f"{requests}: was edited while the job ran; run the command again")
    return Tally(backlog.total, earlier, results.failed, results.first_failure)


def _vet(backlog: Backlog, results: Results, defaults: Mapping[str, str]) -> list[str]:
    """Gives each bad line its row, and returns the models that the file asks for."""
    models: dict[str, str] = {}
    for number, request in backlog.vetted():
        if isinstance(request, BadLine):
            results.append(number, request.outcome)
        else:
            ability, name = ROUTES[request.url], request.body.get("model")
            models.setdefault(
                ability, name if name and isinstance(name, str) else defaults[ability]
            )
    return list(dict.fromkeys(models.values()))


def _answer(
    backlog: Backlog, settings: Settings, ray_address: str | None
) -> Generator[tuple[int, Json]]:
    def announce() -> None:
        progress.listener.get()("Answering", backlog.total - backlog.left, backlog.total)

    if ray_address is None:
        with closing(Answerer(settings)) as answerer:
            announce()
            yield from answerer.answer(backlog)
        return
    with connected(ray_address, settings.engine_options.get("threads")):
        from inlaid.batch.pipeline import answer_on_ray

        announce()
        yield from answer_on_ray(backlog, settings)
