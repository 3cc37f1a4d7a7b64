"""A loaded model: its tokenizer, its prompt builder and its running core. Every task uses one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from inlaid import cancellation, notices
from inlaid.config import EngineConfig
from inlaid.core.startup import start_core
from inlaid.errors import CheckpointError
from inlaid.media import spreading
from inlaid.prompt import ChatTemplate, ExpansionCache, PromptBuilder, Tokenizer
from inlaid.sampling.grammar import Vocabulary


class Service:
    def __init__(self, config: EngineConfig) -> None:
        config.require_fit()
        self.config = config
        checkpoint, spec, plan = config.checkpoint, config.spec, config.plan
        processor = config.family.processor
        self.tokenizer = Tokenizer(checkpoint, [p.text for p in processor.placeholders.values()])
        formats = config.family.possible_call_formats()
        self.template = ChatTemplate(checkpoint, self.tokenizer, processor.placeholders, formats)
        self.expansions = ExpansionCache(processor, plan.media_cache)
        self.prompts = PromptBuilder(
            self.tokenizer,
            self.template,
            processor,
            self.expansions,
            plan.context,
            spec.vocab_size,
            spec.width,
            answers=bool(config.choices),
        )
        self.generation_config = checkpoint.read_json("generation_config.json")
        self.eos_ids = self._find_eos_ids()
        self.vocabulary = Vocabulary(self.tokenizer, config.choices, self.eos_ids)
        self.readers: set[object] = set()  # Of the calls that are reading documents.
        self.core = start_core(config)

    @contextmanager
    def call(self) -> Iterator[list[str]]:
        """Surrounds a call's work on the caller's thread, and gathers its warnings. Closing the
        engine cancels that work."""
        self.core.require_open()
        closing = cancellation.stopped_by(self.core.closed, "the engine is closed")
        with closing, spreading.over(self.config.threads), notices.collected() as warnings:
            yield warnings

    def _find_eos_ids(self) -> frozenset[int]:
        config = self.config.checkpoint.config
        sources = [self.generation_config, config, config.get("text_config")]
        named = self.tokenizer.id_of(self.tokenizer.named_tokens.get("eos_token", ""))
        given = [source.get("eos_token_id") for source in sources if isinstance(source, dict)]
        # `{}` and "" state nothing, as null does. An empty list states that there is no end.
        found: object = next((ids for ids in [*given, named] if ids not in (None, {}, "")), [])
        ids = [self._token_id(entry) for entry in (found if isinstance(found, list) else [found])]
        # A turn's end that is a control token leaves no text to stop at.
        endings = [*self.config.family.stop_strings, self.template.call_format.end_after_call]
        ids += map(self.tokenizer.id_of, endings)
        return frozenset(i for i in ids if i is not None and 0 <= i < self.config.choices)

    def _token_id(self, given: object) -> int | None:
        """An `eos_token_id`, which may be written as 2, 2.0, "2" or the token itself."""
        if given is None or type(given) is int:
            return given
        if number := re.fullmatch(r"([0-9]{1,9})(\.0)?", str(given)):
            return int(number[1])
        if isinstance(given, str) and (token_id := self.tokenizer.id_of(given)) is not None:
            return token_id
        raise CheckpointError(
            f"model {self.config.checkpoint.name!r}: eos_token_id must be a token id or a list "
            f"of them, not {given!r:.40}; mend it in generation_config.json or config.json"
        )
