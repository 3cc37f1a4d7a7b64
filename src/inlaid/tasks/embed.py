"""Makes a unit vector of each input: its prompt is prefilled, and the rows are pooled."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from inlaid import cancellation, notices, progress
from inlaid.core import client
from inlaid.errors import InlaidError, InputError
from inlaid.models import Role
from inlaid.prompt import Part, Prompt
from inlaid.scheduling import sequence
from inlaid.tasks.service import Service

T = TypeVar("T")

EmbedInput = Part | Sequence[Part]  # Several parts get one joint vector.


class Vectors(NamedTuple):
    values: NDArray[np.float32]  # [dimensions], or [inputs, dimensions].
    tokens: int


class Embedder:
    """Runs one `embed` call. Its options are checked before any input is read."""

    def __init__(
        self,
        service: Service,
        task: str | None = None,
        role: Any = None,
        dimensions: int | None = None,
    ) -> None:
        service.config.require("embed")
        recipe = service.config.family.embedding
        assert recipe
        recipe.check_task(task)
        if role not in (None, *get_args(Role)):
            raise InputError(f"role must be 'query' or 'document', not {role!r:.40}")
        width = recipe.width or service.config.spec.width
        is_whole = isinstance(dimensions, Integral) and not isinstance(dimensions, bool)
        if dimensions is not None and not (is_whole and 1 <= dimensions <= width):
            raise InputError(
                f"dimensions must be a whole number from 1 to {width}, not {dimensions!r:.40}"
            )
        self._service, self._recipe, self._task, self._role = service, recipe, task, role
        self.dimensions = dimensions or width

    def each(
        self, sources: Iterable[T], read: Callable[[T], EmbedInput]
    ) -> Generator[Vectors | InlaidError]:
        """A vector or an error for each source, in order and in bounded memory."""
        return client.outcomes(self._service.core, (self._attempt(s, read) for s in sources))

    def all(self, inputs: Part | Iterable[EmbedInput]) -> Vectors:
        """The vectors of all inputs. If any of them fails, the first error is raised."""
        if isinstance(inputs, bytes | dict) or not isinstance(inputs, Part | Iterable):
            raise InputError("inputs must be a list of strings, media, or lists of both")
        listed = [inputs] if isinstance(inputs, Part) else list(inputs)
        values, tokens = np.empty((len(listed), self.dimensions), np.float32), 0
        report = progress.callback.get()
        tasks = (self._attempt(i, listed.__getitem__, f"input {i}: ") for i in range(len(listed)))
        with closing(client.outcomes(self._service.core, tasks)) as outcomes:
            for index, outcome in enumerate(outcomes):
                if isinstance(outcome, InlaidError):
                    raise type(outcome)(f"input {index}: {outcome}") from outcome.__cause__
                values[index], tokens = outcome.values, tokens + outcome.tokens
                report("Embedding", index + 1, len(listed))
        return Vectors(values, tokens)

    def rows(self, inputs: Iterable[EmbedInput]) -> NDArray[np.float32]:
        """As `all`, but inputs are drawn only as there is room for them."""
        rows = []
        with closing(self.each(inputs, lambda given: given)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, InlaidError):
                    raise outcome
                rows.append(outcome.values)
        return np.array(rows, np.float32).reshape(-1, self.dimensions)

    def one(self, given: EmbedInput) -> tuple[NDArray[np.float32], Prompt]:
        task = self._prepare(given)
        return client.result(self._service.core, task).values, task.sequence.prompt

    def _attempt(
        self, source: T, read: Callable[[T], EmbedInput], label: str = ""
    ) -> "_Pooled | InlaidError":
        """The task for a source, or its error. `label` stands before each of its warnings."""
        try:
            with self._service.call() as warnings:
                task = self._prepare(read(source))
        except cancellation.Cancelled:
            raise
        except InlaidError as error:
            return error
        for line in warnings:
            notices.warn(label + line)
        return task

    def _prepare(self, given: EmbedInput) -> "_Pooled":
        recipe, prompts = self._recipe, self._service.prompts
        parts: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        media = [part for part in parts if not isinstance(part, str)]
        if not parts:
            raise InputError("the list is empty; put a string or media in it")
        if not recipe.cuts_text:
            prompts.check_characters(sum(len(part) for part in parts if isinstance(part, str)))
        prompts.check_media(media)
        prompt = recipe.prompt(prompts, parts, self._task, self._role)
        pooled = sequence.Sequence(prompt, recipe.pooling)
        return _Pooled(pooled, self.dimensions, recipe.tokens(prompt))


class _Pooled:
    def __init__(self, pooled: sequence.Sequence, dimensions: int, tokens: int) -> None:
        self.sequence = pooled
        self.report: progress.Callback = progress.ignore  # Progress is counted in inputs.
        self.finished = False
        self._dimensions = dimensions
        self._tokens = tokens

    def step(self, row: NDArray[np.float32]) -> Vectors:
        self.finished = True
        kept = row[: self._dimensions]
        if not 0 < (length := np.linalg.norm(kept)) < np.inf:
            raise InlaidError("the model's vector is zero or not finite; try precision='fp32'")
        return Vectors(kept / length, self._tokens)
