"""Lets a chat model that takes no audio answer about sound, from a second model's transcript.

Only the command line does this, since it loads a model that the caller did not name.
"""

import threading
from collections.abc import Callable, Iterable

from inlaid import notices
from inlaid.cancellation import Cancelled
from inlaid.config import EngineConfig
from inlaid.errors import InlaidError
from inlaid.media import Audio, Video
from inlaid.media.source import name_of
from inlaid.media.survey import has_sound
from inlaid.models.family import TranscriptionParams
from inlaid.prompt import Part
from inlaid.tasks.service import Service
from inlaid.tasks.transcribe import transcribe


class Ears:
    """Transcribes the sound in a chat's parts with `model`, which is loaded at first need."""

    def __init__(
        self, model: str, chat: Service, tell: Callable[[str], None], is_on: bool = True
    ) -> None:
        """`tell` is given a line before each file is transcribed."""
        self._model, self._chat, self._tell = model, chat, tell
        self._senses = chat.config.family.processor.placeholders
        self._is_on = is_on and "audio" not in self._senses
        self._service: Service | None = None
        self._loading = threading.Lock()

    def close(self) -> None:
        if self._service:
            self._service.core.close()

    def hear(self, parts: Iterable[Part]) -> list[Part]:
        """The parts, with a transcript in place of each sound and after each video."""
        return [new for part in parts for new in (self._heard(part) if self._is_on else [part])]

    def _heard(self, part: Part) -> list[Part]:
        if isinstance(part, Audio):
            return [f"Transcript of the recording:\n{self._words(part) or '(nobody speaks)'}\n\n"]
        if not isinstance(part, Video) or not has_sound(part):
            return [part]
        name = name_of(part.source, part.modality)
        try:
            words = self._words(part)
        except Cancelled:
            raise
        except InlaidError as error:  # Its pictures can still be asked about.
            notices.warn(f"{name}: its sound is left out ({error})")
            return [part]
        if not words:
            return [part]
        if "video" not in self._senses:
            notices.warn(f"{name}: only its speech is used, since this model takes no video")
            return [f"Transcript of the video:\n{words}\n\n"]
        tokenizer, room = self._chat.tokenizer, self._chat.prompts.context // 4
        if len(tokens := tokenizer.encode(words)) > room:  # The frames need the rest.
            share, words = room / len(tokens), tokenizer.decode(tokens[:room])
            notices.warn(
                f"{name}: only the first {share:.0%} of its speech fits beside its frames; "
                "use transcribe, or search --places"
            )
        return [part, f"Transcript of the video:\n{words}\n\n"]

    def _words(self, item: Audio | Video) -> str:
        self._tell(
            f"{name_of(item.source, item.modality)}: this model cannot hear, so "
            f"{self._model} transcribes it; --no-transcribe turns that off"
        )
        with self._loading:
            if not self._service:
                chat = self._chat.config
                device, threads = str(getattr(chat.ops, "device", "cpu")), chat.threads
                config = EngineConfig(self._model, device=device, threads=threads)
                self._service = Service(config)
        transcript = transcribe(self._service, item, TranscriptionParams())
        for line in transcript.warnings:
            notices.warn(line)
        return transcript.text
