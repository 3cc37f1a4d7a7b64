"""Which model answers each line, where the command names none.

Models are loaded one after another, so a file may name any number, and one that cannot be loaded
fails only its own lines.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from inlaid.batch.lines import (
    NOT_LOADED,
    BadLine,
    Line,
    LoadError,
    Outcomes,
    Request,
    failure,
    parse,
)
from inlaid.batch.request_file import RequestFile
from inlaid.config import EngineConfig
from inlaid.errors import InlaidError, one_line
from inlaid.server.settings import Settings


class Need(NamedTuple):
    """The model and the ability that a line asks for."""

    model: str  # Empty for any.
    ability: str


@dataclass
class Selection:
    """The waiting lines that have one of these needs. Ray pickles it."""

    requests: RequestFile
    needs: set[Need]

    def __iter__(self) -> Iterator[Line]:
        return (line for line in self.requests if _need_of(line) in self.needs)


class Router:
    def __init__(self, requests: RequestFile, settings: Settings, has_answers: bool) -> None:
        """`has_answers` says whether an earlier run answered any line."""
        self._requests, self._settings, self._has_answers = requests, settings, has_answers
        self._models: dict[str, None] = {}  # In the order of the file, which a resumed job keeps.
        self._waiting: dict[str, set[str]] = defaultdict(set)  # Abilities, by `Need.model`.
        self._failures: dict[Need, str] = {}

    def add(self, number: int, request: Request) -> None:
        """Note each good line of the file, in order, whether or not it has a row."""
        self._models.setdefault(request.model or self._settings.defaults[request.ability])
        if self._requests.is_pending(number):
            self._waiting[request.model].add(request.ability)

    def answer(
        self, answer_with: Callable[[str, Iterable[Line]], Outcomes], is_remote: bool
    ) -> Outcomes:
        """Answer the pending lines, a model at a time.

        Lines that name no model go to the file's first that loads and has the ability.
        If no model loads at all, the job is at fault rather than a line, and `LoadError` is raised.
        """
        unnamed, defaults = self._waiting[""], self._settings.defaults
        load_errors: list[str] = []
        for model in self._models:
            named = {Need(model, ability) for ability in self._waiting[model]}
            if not (named or unnamed):
                continue
            try:
                config = self._survey(model, is_remote)
                taken = unnamed.intersection(config.abilities)
                needs = self._able(config, named) | {Need("", ability) for ability in taken}
                if needs:
                    yield from answer_with(model, Selection(self._requests, needs))
                    unnamed, self._has_answers = unnamed - taken, True
            except LoadError as error:
                lost = {ability for ability in unnamed if defaults[ability] == model}
                needs, unnamed = named | {Need("", ability) for ability in lost}, unnamed - lost
                self._failures |= dict.fromkeys(needs, str(error))
                load_errors.append(str(error))
        if load_errors and not self._has_answers:
            raise LoadError(load_errors[0])
        for line in self._requests if self._failures else ():
            if (need := _need_of(line)) and (cause := self._failures.get(need)):
                yield line.number, failure(line.text, NOT_LOADED, cause)

    def _survey(self, model: str, is_remote: bool) -> EngineConfig:
        """Read the model's config, without its weights. An actor's device may not be here."""
        options = {**self._settings.engine_options, **({"device": "cpu"} if is_remote else {})}
        try:
            return EngineConfig(model, **options)
        except InlaidError as error:
            raise LoadError(str(error)[:1000]) from error
        except Exception as error:  # The name is any text that a line holds.
            raise LoadError(f"cannot get model {model!r:.200}: {one_line(error)}") from error

    def _able(self, config: EngineConfig, needs: set[Need]) -> set[Need]:
        """Return the needs that the model meets. The others fail before any weights are fetched."""
        for need in needs:
            try:
                config.require(need.ability)
            except InlaidError as error:
                self._failures[need] = str(error)
        return {need for need in needs if need not in self._failures}


def _need_of(line: Line) -> Need | None:
    with suppress(BadLine):
        request = parse(line.text)
        return Need(request.model, request.ability)
    return None
