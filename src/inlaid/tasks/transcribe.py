"""Runs a family's transcriber, whose readings go through the scheduler like any other request."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid import progress
from inlaid.core import client
from inlaid.errors import InputError
from inlaid.media import Audio, Image, Video
from inlaid.models.family import Listening, Steering
from inlaid.results import Transcript
from inlaid.scheduling.sequence import Sequence
from inlaid.tasks.service import Service


def transcribe(service: Service, source: Any, asked: Listening) -> Transcript:
    """`source` is an `Audio`, a `Video` with sound, or what either is made from."""
    service.config.require("transcribe")
    transcriber = service.config.family.transcriber
    assert transcriber
    if not isinstance(asked.prompt, str):
        raise InputError(f"prompt must be text, not {type(asked.prompt).__name__}")
    service.prompts.check_characters(len(asked.prompt))
    if not isinstance(source, Audio):
        source = Audio(source.source if isinstance(source, Image | Video) else source)

    def run(steering: Steering) -> None:
        client.result(service.core, _Steered(steering))

    with service.call() as warnings:
        transcript = transcriber(source, asked, service.tokenizer, run)
    return replace(transcript, warnings=warnings)


class _Steered:
    def __init__(self, steering: Steering) -> None:
        self.sequence = Sequence(steering.prompt)
        self.report: progress.Callback = progress.ignore  # Progress is counted in the recording.
        self.finished = False
        self._steering = steering

    def step(self, logits: NDArray[np.float32]) -> Steering | None:
        self.sequence.token_ids += (tokens := self._steering.choose(logits))
        self.finished = not tokens
        return self._steering if self.finished else None
