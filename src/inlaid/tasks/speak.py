"""Text to speech: each piece of the text goes through the scheduler, then through the vocoder."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from inlaid import progress
from inlaid.core import client
from inlaid.core.engine_core import Task
from inlaid.errors import CheckpointError, InlaidError, InputError
from inlaid.media.speech import Speech
from inlaid.models.family import SpeechChunk, SpeechParams
from inlaid.sampling.params import read_sampling
from inlaid.sampling.sampler import Sampler
from inlaid.scheduling.sequence import Sequence
from inlaid.tasks.service import Service

MAX_CHARACTERS = 100_000
# The next piece is made while the caller uses the last one, and none beyond it.
PIECES_AT_ONCE = 2


class SpeechJob:
    """One `speak` call. The constructor refuses bad input, before any sound is generated."""

    def __init__(self, service: Service, params: SpeechParams) -> None:
        config = service.config
        config.require("speak")
        if (speaker := service.core.speaker) is None:
            service.core.require_open()
            raise CheckpointError(
                f"model {config.checkpoint.name!r} cannot speak, since it lacks "
                f"{', '.join(config.family.missing)}; is the checkpoint complete?"
            )
        check_text(params.text)
        self._service = service
        self._seed = read_sampling({"seed": params.seed}, {}, config.choices).seed
        self._chunks = speaker(params, service.prompts)

    def __len__(self) -> int:
        return len(self._chunks)

    def pieces(self) -> Generator[Speech]:
        """Yields the sound of each piece in order. Closing the generator cancels the rest."""
        service, report = self._service, progress.callback.get()
        tasks: Iterator[Task[Speech]] = (
            _ChunkTask(begin(), self._seed, number, service.prompts.context)
            for number, begin in enumerate(self._chunks)
        )
        report("Speaking", 0, len(self))
        with closing(client.outcomes(service.core, tasks, PIECES_AT_ONCE)) as outcomes:
            for done, outcome in enumerate(outcomes, 1):
                if isinstance(outcome, InlaidError):
                    raise outcome
                report("Speaking", done, len(self))
                yield outcome

    def whole(self) -> Speech:
        pieces = list(self.pieces())
        return Speech(
            samples=np.concatenate([piece.samples for piece in pieces]),
            sample_rate=pieces[0].sample_rate,
            codes=[code for piece in pieces for code in piece.codes],
        )


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"the text to speak must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"the text to speak has over {MAX_CHARACTERS:,} characters; speak it in parts"
        )
    if not any(map(str.isalnum, text)):
        raise InputError("the text to speak is empty: it has no letter or digit")


class _ChunkTask:
    """Samples one chunk's speech tokens on the engine's thread, then hands over its vocoding."""

    def __init__(self, chunk: SpeechChunk, seed: int | None, number: int, context: int) -> None:
        self.sequence = Sequence(chunk.prompt)
        self.report: progress.Callback = progress.ignore  # Progress is counted in pieces.
        self.finished = False
        self._chunk = chunk
        sampling = read_sampling(chunk.sampling, {}, len(chunk.allowed))
        self._sampler = Sampler(replace(sampling, seed=seed), (), [chunk.end], number)
        self._limit = min(context, len(self.sequence.token_ids) + (sampling.max_tokens or context))
        self._noise_seed = (seed or 0) + number

    def step(self, logits: NDArray[np.float32]) -> Generator[None, None, Speech] | None:
        chunk, token_ids = self._chunk, self.sequence.token_ids
        token_ids.append(token := self._sampler(logits, chunk.allowed))
        goes_on = token != chunk.end and chunk.add(token)
        self.finished = not goes_on or len(token_ids) >= self._limit
        return chunk.sound(self._noise_seed) if self.finished else None
