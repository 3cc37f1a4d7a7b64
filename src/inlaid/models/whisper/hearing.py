"""The decoder's readings of one stretch of sound, and how far the best can be believed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.models.family import Listening
from inlaid.models.whisper import segments
from inlaid.models.whisper.detection import Chances, sounds_like_noise, sounds_like_speech
from inlaid.models.whisper.quiet import Samples
from inlaid.models.whisper.reading import Marks, Reading
from inlaid.models.whisper.segments import Phrase
from inlaid.prompt import Prompt, Span, Tokenizer, digest_of

RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Whisper's authors' bounds: on the chance that nobody speaks, and on a token's mean logprob.
NO_SPEECH, UNSURE = 0.6, -1.0


@dataclass(frozen=True)
class Hearing:
    reading: Reading
    phrases: list[Phrase]
    is_stuck: bool = False  # In a loop at every temperature, whose repeats have been cut out.

    @cached_property
    def is_believed(self) -> bool:
        """Whether it is sure of some words. It is always sure of a repeat, so none counts."""
        firsts = {phrase.text: phrase for phrase in reversed(self.phrases)}.values()
        return any(
            phrase.logprob > UNSURE and any(map(str.isalnum, phrase.text)) for phrase in firsts
        ) and not (self.reading.ran_over and sounds_like_noise(self.reading.chances))

    @property
    def is_of_speech(self) -> bool:
        """Whether its words, right or wrong, seem to stand where speech does."""
        return self.is_believed or sounds_like_speech(self.reading.chances)

    @property
    def is_silent(self) -> bool:
        is_unsure = self.reading.logprob < UNSURE or self.is_noise
        return self.reading.no_speech > NO_SPEECH and is_unsure

    @property
    def is_noise(self) -> bool:
        """Music, say: neither the language nor the words are clear."""
        return sounds_like_noise(self.reading.chances) and not self.is_believed


class Decoding:
    """Runs the model for one call, with its task, prompt and temperature."""

    def __init__(
        self,
        config: DecoderConfig,
        marks: Marks,
        asked: Listening,
        tokenizer: Tokenizer,
        run: Callable[[Reading], None],
    ) -> None:
        self._marks, self._tokenizer, self._run = marks, tokenizer, run
        self._slots = config.cross_slots
        self._task = "translate" if asked.translate else "transcribe"
        self._temperature = asked.temperature
        room = config.context - config.cross_slots
        hints = tokenizer.encode(tokenizer.escape(f" {asked.prompt.strip()}"))
        if len(hints := [token for token in hints if token < marks.end]) >= room // 2:
            raise InputError(f"the prompt has {len(hints)} tokens; it may have {room // 2 - 1}")
        self._opening = [*([marks.previous, *hints] if asked.prompt.strip() else []), marks.start]
        self._room = room - len(self._opening) - 2  # For the language and the task.

    def chances(self, samples: Samples) -> Chances:
        """Of each language, without decoding any words."""
        reading = Reading(self._prompt(samples), self._marks, None, self._task, 0, 0)
        self._run(reading)
        return reading.chances

    def hear(self, samples: Samples, choose_language: Callable[[Chances], str]) -> Hearing:
        """A reading that loops is tried again with more chance in it, on the cached keys."""
        prompt, marks = self._prompt(samples), self._marks

        def read(temperature: float) -> tuple[Hearing, bool]:
            reading = Reading(prompt, marks, choose_language, self._task, temperature, self._room)
            self._run(reading)
            phrases = [*segments.phrases_of(reading, marks.first_time, self._tokenizer)]
            return Hearing(reading, phrases), segments.loops(phrases, len(samples))

        first, loops = read(self._temperature)
        if not loops or first.is_silent or first.is_noise:
            return first
        for temperature in (t for t in RETRY_TEMPERATURES if t > self._temperature):
            hearing, loops = read(temperature)
            if not loops and hearing.reading.logprob > UNSURE:
                return hearing
        if not first.reading.ran_over:  # It came to an end, so the repeats were probably spoken.
            return first
        phrases = segments.without_repeats(first.phrases, self._tokenizer)
        return Hearing(first.reading, phrases, is_stuck=True)

    def _prompt(self, samples: Samples) -> Prompt:
        span = Span("audio", digest_of(samples), self._slots, samples)
        return Prompt([0] * self._slots + self._opening, [span])
