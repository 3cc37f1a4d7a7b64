"""From a file of requests to a file of results, going on from wherever that ends."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from inlaid import progress
from inlaid.batch.answerer import Answerer
from inlaid.batch.backlog import Backlog
from inlaid.batch.cluster import connected
from inlaid.batch.lines import BadLine, Line, Outcomes
from inlaid.batch.results import Count, Results
from inlaid.batch.routing import Router
from inlaid.errors import InputError
from inlaid.server.settings import Settings


class Tally(NamedTuple):
    total: int
    earlier: int  # That had a row at the start.
    failed: Count
    warned: Count


def run(requests: Path, out: Path, settings: Settings, ray_address: str | None) -> Tally:
    """Without `settings.models`, each line is answered by the model that it names."""
    backlog = Backlog(requests, settings.max_body, settings.models)
    with closing(Results(out, backlog)) as results:
        earlier, report = backlog.total - backlog.left, progress.callback.get()
        router = Router(backlog, settings, has_answers=earlier > results.failed.rows)
        for number, request in backlog.vetted() if backlog.left else ():
            if isinstance(request, BadLine):
                results.append(number, request.outcome)
            else:
                router.add(number, request)
        if backlog.left:
            with closing(_answer(backlog, settings, router, ray_address)) as outcomes:
                for number, outcome in outcomes:
                    results.append(number, outcome)
                    done = backlog.total - backlog.left
                    report(f"Answered {done:,} of {backlog.total:,}", done, backlog.total)
    if backlog.left:
        raise InputError(f"{requests}: was edited while the job ran; run the command again")
    return Tally(backlog.total, earlier, results.failed, results.warned)


def _answer(
    backlog: Backlog, settings: Settings, router: Router, ray_address: str | None
) -> Outcomes:
    with ExitStack() as stack:
        answer: Callable[[Iterable[Line], Settings], Outcomes] = _answer_here
        if ray_address is not None:
            stack.enter_context(connected(ray_address, settings.engine_options.get("threads")))
            from inlaid.batch.pipeline import answer_on_ray

            answer = answer_on_ray
        progress.callback.get()("Answering", backlog.total - backlog.left, backlog.total)
        if settings.models:
            yield from answer(backlog, settings)
        else:
            yield from router.answer(
                lambda model, lines: answer(lines, replace(settings, models=[model])),
                is_remote=ray_address is not None,
            )


def _answer_here(lines: Iterable[Line], settings: Settings) -> Outcomes:
    with closing(Answerer(settings)) as answerer:
        yield from answerer.answer(lines)
