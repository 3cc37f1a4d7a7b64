"""Speech to text: each decoding pass of a family's transcriber is a request to the scheduler."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid import progress
from inlaid.core import client
from inlaid.errors import InputError
from inlaid.media import Audio, Image, Video
from inlaid.models.family import DecodingTask, TranscriptionParams
from inlaid.results import Transcript
from inlaid.scheduling.sequence import Sequence
from inlaid.tasks.service import Service


def transcribe(service: Service, source: Any, params: TranscriptionParams) -> Transcript:
    """`source` is an `Audio`, a `Video` with sound, or what either is made from."""
    service.config.require("transcribe")
    transcriber = service.config.family.transcriber
    assert transcriber
    if not isinstance(params.prompt, str):
        raise InputError(f"prompt must be text, not {type(params.prompt).__name__}")
    service.prompts.check_characters(len(params.prompt))
    if not isinstance(source, Audio):
        source = Audio(source.source if isinstance(source, Image | Video) else source)

    def run(task: DecodingTask) -> None:
        client.result(service.core, _Scheduled(task))

    with service.call() as warnings:
        transcript = transcriber(source, params, service.tokenizer, run)
    return replace(transcript, warnings=warnings)


class _Scheduled:
    """Adapts a family's decoding task to the engine's loop."""

    def __init__(self, task: DecodingTask) -> None:
        self.sequence = Sequence(task.prompt)
        self.report: progress.Callback = progress.ignore  # Progress is counted in the recording.
        self.finished = False
        self._task = task

    def step(self, logits: NDArray[np.float32]) -> DecodingTask | None:
        self.sequence.token_ids += (tokens := self._task.choose(logits))
        self.finished = not tokens
        return self._task if self.finished else None
