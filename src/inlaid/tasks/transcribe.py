"""Speech to text: each decoding pass of a family's transcriber is a request to the scheduler."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from inlaid import notices, progress
from inlaid.core import client, threads
from inlaid.errors import InputError
from inlaid.media import Audio, Image, Video
from inlaid.models.family import DecodingTask, Heard, StreamingTranscriber, TranscriptionParams
from inlaid.prompt import Prompt
from inlaid.results import Segment, Transcript
from inlaid.scheduling.sequence import Sequence
from inlaid.tasks.service import Service

T = TypeVar("T")
R = TypeVar("R")


def transcribe(service: Service, source: Any, params: TranscriptionParams) -> Transcript:
    transcription = Transcription(service, source, params)
    for _ in transcription.heard():
        pass
    return transcription.transcript


def can_time_words(service: Service) -> bool:
    """Word times need all the alignment heads, so the model must be in one process."""
    config = service.config
    return isinstance(config.family.transcriber, StreamingTranscriber) and not config.is_divided


class Transcription:
    """One call. `source` is an `Audio`, a `Video` with sound, or what either is made from."""

    transcript: Transcript  # Once all has been heard.

    def __init__(self, service: Service, source: Any, params: TranscriptionParams) -> None:
        service.config.require("transcribe")
        if not isinstance(params.prompt, str):
            raise InputError(f"prompt must be text, not {type(params.prompt).__name__}")
        service.prompts.check_characters(len(params.prompt))
        if params.words and not can_time_words(service):
            raise InputError("word times need a model that gives them, in one process")
        if not isinstance(source, Audio):
            source = Audio(source.source if isinstance(source, Image | Video) else source)
        self._service, self._source, self._params = service, source, params

    def segments(self) -> Generator[Segment]:
        """Yields each segment, and then issues the transcript's warnings."""
        with closing(self.heard()) as heard:
            yield from (segment for segment, _ in heard)
        for line in self.transcript.warnings:
            notices.warn(line)

    def heard(self) -> Generator[Heard]:
        warnings: list[str] = []
        with closing(self._run()) as steps:
            while True:
                with self._service.call() as own:
                    step = next(steps)
                warnings += [line for line in own if line not in warnings]
                if isinstance(step, Transcript):
                    self.transcript = replace(step, warnings=warnings)
                    return
                yield step

    def _run(self) -> Generator[Heard | Transcript]:
        service, transcriber = self._service, self._service.config.family.transcriber
        assert transcriber
        given = self._source, self._params, service.tokenizer, _Runner(service)
        if isinstance(transcriber, StreamingTranscriber):
            yield (yield from transcriber.stream(*given))
        else:
            transcript = transcriber(*given)
            yield from (Heard(segment, f" {segment.text}") for segment in transcript.segments)
            yield transcript


class _Runner:
    """Runs one transcription's passes, which share the engine as one owner."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def __call__(self, task: DecodingTask) -> None:
        client.result(self._service.core, _Scheduled(task), owner=self)

    def align(self, prompt: Prompt) -> NDArray[np.float32]:
        return client.result(self._service.core, _Aligned(prompt), owner=self)

    def map(self, function: Callable[[T], R], items: Iterable[T], at_once: int) -> Generator[R]:
        def in_call(item: T) -> R:
            with self._service.call():
                return function(item)

        return threads.mapped(in_call, items, lambda: at_once)


class _Scheduled:
    """Adapts a family's decoding task to the engine's loop."""

    def __init__(self, task: DecodingTask) -> None:
        self.sequence = Sequence(task.prompt)
        self.sequence.gathers = True  # Nobody sees its tokens before the last.
        self.report: progress.Callback = progress.ignore  # Progress is counted in the recording.
        self.finished = False
        self._task = task

    def step(self, logits: NDArray[np.float32]) -> DecodingTask | None:
        self.sequence.token_ids += (tokens := self._task.choose(logits))
        self.finished = not tokens
        return self._task if self.finished else None


class _Aligned:
    def __init__(self, prompt: Prompt) -> None:
        self.sequence = Sequence(prompt, "alignment")
        self.report: progress.Callback = progress.ignore
        self.finished = False

    def step(self, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        self.finished = True
        return scores
