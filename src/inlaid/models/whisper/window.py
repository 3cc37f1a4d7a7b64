"""Decodes one window with temperature fallback, and judges how far the result can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.models.family import Runner, TranscriptionParams
from inlaid.models.whisper import segments, words
from inlaid.models.whisper.decoder import text_start
from inlaid.models.whisper.decoding import DecodingPass, SpecialTokens
from inlaid.models.whisper.language_id import LanguageProbs, sounds_like_noise, sounds_like_speech
from inlaid.models.whisper.segments import Phrase
from inlaid.models.whisper.vad import Samples, VoiceActivity
from inlaid.prompt import Prompt, Span, Tokenizer, digest_of

RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Whisper's authors' bounds: on the probability that nobody speaks, and on a token's mean logprob.
NO_SPEECH, UNSURE = 0.6, -1.0


@dataclass(frozen=True)
class Hypothesis:
    """The phrases that one pass found in a window."""

    decoded: DecodingPass
    phrases: list[Phrase]
    is_stuck: bool = False  # It looped at every temperature, and the repeats are cut out.

    @cached_property
    def is_confident(self) -> bool:
        """Whether the model is sure of some words. Repeats do not count: it is sure of any."""
        firsts = {phrase.text: phrase for phrase in reversed(self.phrases)}.values()
        return any(
            phrase.logprob > UNSURE and any(map(str.isalnum, phrase.text)) for phrase in firsts
        ) and not (self.decoded.ran_over and sounds_like_noise(self.decoded.language_probs))

    @property
    def is_of_speech(self) -> bool:
        """Whether the words, right or wrong, seem to stand where there is speech."""
        return self.is_confident or sounds_like_speech(self.decoded.language_probs)

    @property
    def is_silent(self) -> bool:
        is_unsure = self.decoded.logprob < UNSURE or self.is_noise
        return self.decoded.no_speech > NO_SPEECH and is_unsure

    @property
    def is_noise(self) -> bool:
        """Whether neither the language nor the words are clear, as with music."""
        return sounds_like_noise(self.decoded.language_probs) and not self.is_confident


class WindowDecoder:
    """Runs the model for one call, with its task, prompt and temperature."""

    def __init__(
        self,
        config: DecoderConfig,
        special: SpecialTokens,
        params: TranscriptionParams,
        tokenizer: Tokenizer,
        run: Runner,
    ) -> None:
        self._special, self._tokenizer, self._run = special, tokenizer, run
        self._slots, self._rows = text_start(config), config.cross_tokens
        self.times_words = params.words
        self._task = "translate" if params.translate else "transcribe"
        self._temperature = params.temperature
        room = config.context - text_start(config)
        hints = tokenizer.encode(tokenizer.escape(f" {params.prompt.strip()}"))
        if len(hints := [token for token in hints if token < special.end]) >= room // 2:
            raise InputError(f"the prompt has {len(hints)} tokens; it may have {room // 2 - 1}")
        self._opening = [
            *([special.previous, *hints] if params.prompt.strip() else []),
            special.start,
        ]
        self._room = room - len(self._opening) - 2  # For the language and the task.

    def detect_language(self, samples: Samples) -> LanguageProbs:
        """The probability of each language. No words are decoded."""
        decoded = DecodingPass(self._prompt(samples), self._special, None, self._task, 0, 0)
        self._run(decoded)
        return decoded.language_probs

    def decode(
        self, samples: Samples, choose_language: Callable[[LanguageProbs], str]
    ) -> Hypothesis:
        """A pass that loops is repeated at higher temperatures, on the cached encoder output."""
        prompt, special = self._prompt(samples), self._special

        def attempt(temperature: float) -> tuple[Hypothesis, bool]:
            decoded = DecodingPass(
                prompt, special, choose_language, self._task, temperature, self._room
            )
            self._run(decoded)
            phrases = [*segments.phrases_of(decoded, special.first_time, self._tokenizer)]
            return Hypothesis(decoded, phrases), segments.loops(phrases, len(samples))

        first, loops = attempt(self._temperature)
        if not loops or first.is_silent or first.is_noise:
            return first
        for temperature in (t for t in RETRY_TEMPERATURES if t > self._temperature):
            hypothesis, loops = attempt(temperature)
            if not loops and hypothesis.decoded.logprob > UNSURE:
                return hypothesis
        if not first.decoded.ran_over:  # It came to an end, so the repeats were probably spoken.
            return first
        phrases = segments.without_repeats(first.phrases, self._tokenizer)
        return Hypothesis(first.decoded, phrases, is_stuck=True)

    def time_words(
        self, hypothesis: Hypothesis, sound: VoiceActivity
    ) -> list[list[words.TimedWord]]:
        """The words of each phrase. The window's keys are still cached."""
        special, language = self._special, hypothesis.decoded.language
        task = [special.languages[language], special.tasks[self._task]] if language else []
        opening = [special.start, *task, special.first_time - 1]  # The last asks for no timestamps.
        said = [token for phrase in hypothesis.phrases for token in phrase.token_ids]
        token_ids = [*[0] * self._slots, *opening, *said[: self._room - 2], special.end]
        prompt = replace(self._prompt(sound.samples), token_ids=token_ids, pool_from=self._slots)
        scores = self._run.align(prompt).reshape(len(token_ids) - self._slots, -1, self._rows)
        starts = words.token_starts(scores, len(sound.samples), len(opening))
        starts += starts[-1:] * (len(said) + 1 - len(starts))
        return words.words_of(hypothesis.phrases, starts, sound, self._tokenizer)

    def _prompt(self, samples: Samples) -> Prompt:
        span = Span("audio", digest_of(samples), self._slots, samples)
        return Prompt([0] * self._slots + self._opening, [span])
