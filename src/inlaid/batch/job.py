"""Runs a batch job: answers each line of a file of requests that has no result yet."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from inlaid import progress
from inlaid.batch.client import BatchClient
from inlaid.batch.cluster import connected
from inlaid.batch.lines import BadLine, Line, Outcomes
from inlaid.batch.request_file import RequestFile
from inlaid.batch.results import Count, Results
from inlaid.batch.routing import Router
from inlaid.errors import InputError
from inlaid.server.settings import Settings


class Tally(NamedTuple):
    total: int
    earlier: int  # Lines that had a result at the start.
    failed: Count
    warned: Count


def run(requests: Path, out: Path, settings: Settings, ray_address: str | None) -> Tally:
    """Answer `requests` into `out`. Without `settings.models`, each line names its model."""
    file = RequestFile(requests, settings.max_body, settings.models)
    with closing(Results(out, file)) as results:
        earlier, report = file.total - file.left, progress.callback.get()
        router = Router(file, settings, has_answers=earlier > results.failed.rows)
        for number, request in file.validated() if file.left else ():
            if isinstance(request, BadLine):
                results.append(number, request.outcome)
            else:
                router.add(number, request)
        if file.left:
            with closing(_answer(file, settings, router, ray_address)) as outcomes:
                for number, outcome in outcomes:
                    results.append(number, outcome)
                    done = file.total - file.left
                    report(f"Answered {done:,} of {file.total:,}", done, file.total)
    if file.left:
        raise InputError(f"{requests}: was edited while the job ran; run the command again")
    return Tally(file.total, earlier, results.failed, results.warned)


def _answer(
    file: RequestFile, settings: Settings, router: Router, ray_address: str | None
) -> Outcomes:
    with ExitStack() as stack:
        answer: Callable[[Iterable[Line], Settings], Outcomes] = _answer_here
        if ray_address is not None:
            stack.enter_context(connected(ray_address, settings.engine_options.get("threads")))
            from inlaid.batch.pipeline import answer_on_ray

            answer = answer_on_ray
        progress.callback.get()("Answering", file.total - file.left, file.total)
        if settings.models:
            yield from answer(file, settings)
        else:
            yield from router.answer(
                lambda model, lines: answer(lines, replace(settings, models=[model])),
                is_remote=ray_address is not None,
            )


def _answer_here(lines: Iterable[Line], settings: Settings) -> Outcomes:
    with closing(BatchClient(settings)) as client:
        yield from client.answer(lines)
