"""Scores documents for a query: each pair is prefilled, and its pooled row is a logit."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid import notices, progress
from inlaid.core import client
from inlaid.errors import InlaidError, InputError
from inlaid.scheduling.sequence import Sequence
from inlaid.tasks.service import Service


class Scores(NamedTuple):
    logits: NDArray[np.float32]
    tokens: int

    @property
    def chances(self) -> NDArray[np.float64]:
        return np.exp(-np.logaddexp(0, -self.logits.astype(np.float64)))


def rerank(service: Service, query: str, documents: Iterable[str]) -> NDArray[np.float32]:
    """The scores as the checkpoint states them: logits, or their sigmoid."""
    scores, recipe = score(service, query, documents), service.config.family.reranking
    return scores.logits if recipe and recipe.gives_logits else scores.chances.astype(np.float32)


def score(service: Service, query: str, documents: Iterable[str]) -> Scores:
    service.config.require("rerank")
    recipe = service.config.family.reranking
    assert recipe
    is_list = isinstance(documents, Iterable) and not isinstance(documents, str | dict)
    listed = list(documents) if is_list else []
    if not (is_list and all(isinstance(text, str) for text in (query, *listed))):
        raise InputError("rerank takes a query and a list of documents, all of them strings")

    def tasks() -> Iterator[_Scored]:
        for index, document in enumerate(listed):
            with service.call() as warnings:
                prompt = recipe.prompt(service.prompts, query, document)
            for line in warnings:
                notices.warn(f"document {index}, with the query: {line}")
            yield _Scored(Sequence(prompt, recipe.pooling))

    logits, tokens = np.empty(len(listed), np.float32), 0
    with closing(client.outcomes(service.core, tasks())) as outcomes:
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, InlaidError):
                raise outcome
            logits[index], tokens = outcome.logits[0], tokens + outcome.tokens
    return Scores(logits, tokens)


class _Scored:
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.report: progress.Callback = progress.ignore
        self.finished = False

    def step(self, row: NDArray[np.float32]) -> Scores:
        self.finished = True
        if not np.isfinite(row).all():
            raise InlaidError("the model's score is not finite; try precision='fp32'")
        return Scores(row, len(self.sequence.token_ids))
