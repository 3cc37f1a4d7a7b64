"""Holds an answer to a JSON schema or to a tool call, through llguidance."""

import json
import re
import threading
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.prompt import Dialect, Tokenizer, Tools

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20
# With white space left free, a small model can write nothing else until its tokens run out.
STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LINE_BREAK = r'"\n"?'  # Some models set a call's markers on lines of their own.


class Grammar:
    """Where one answer stands in its grammar."""

    def __init__(self, matcher: "LLMatcher", tokens: "LLTokenizer", vocab_size: int) -> None:
        self._matcher = matcher
        self._tokens = tokens
        self._vocab_size = vocab_size
        self._check()

    def after(self, text: str) -> "Grammar | None":
        """A copy that has read `text`; None if the text already breaks the grammar."""
        matcher = self._matcher.deep_copy()
        fits = matcher.consume_tokens(self._tokens.greedy_tokenize(text))
        return Grammar(matcher, self._tokens, self._vocab_size) if fits else None

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, token_id: int) -> bool:
        """True if nothing more can follow."""
        self._matcher.consume_token(token_id)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().split("\n")[0][:300]
            cause = re.sub(r"^at \d+\(\d+\): ", "", cause)  # A place in our grammar, not in theirs.
            raise InputError(f"the schema or the tools' parameters cannot be enforced: {cause}")


class Vocabulary:
    """The tokens as bytes. It is built at first use, which takes a moment."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._eos_ids = sorted(eos_ids)
        self._built: LLTokenizer | None = None
        self._lock = threading.Lock()

    def load(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._built is None:
                size = max(self._size, self._tokenizer.size)
                try:
                    self._built = LLTokenizer(
                        self._tokenizer.to_json(), size, self._eos_ids or None
                    )
                except ValueError as error:
                    raise CheckpointError(
                        f"this model's tokens cannot be read as bytes: {one_line(error)}"
                    ) from None
            return self._built

    def bytes_of(self, token_id: int) -> bytes:
        return self.load().decode_bytes([token_id])

    def grammar(
        self, schema: Mapping[str, Any] | None, tools: Tools, dialect: Dialect
    ) -> Grammar | None:
        """For the whole answer; or, if only strict tools bind it, for a call once it is opened."""
        free = schema is None and not tools.required
        if free and not tools.strict:
            return None
        from llguidance import LLMatcher

        # Each schema is a rule of its own, so that its references resolve within it.
        schemas = [] if schema is None or tools.required else [schema]
        choices = [f"{self._literal(dialect.text_opening)} json_0"] * len(schemas)
        for function in (tool["function"] for tool in tools.allowed):
            rule = self._call_rule(function["name"], f"json_{len(schemas)}", dialect, opened=free)
            parameters = function.get("parameters") or {"additionalProperties": False}
            choices.append(rule)
            schemas.append({"type": "object", **parameters})
        try:
            rules = [
                f"json_{i}: %json {json.dumps({**s, 'x-guidance': STYLE}, allow_nan=False)}"
                for i, s in enumerate(schemas)
            ]
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the schema is not JSON: {one_line(error)}") from None
        text = "\n".join([f"start: {' | '.join(choices)}", *rules])
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(
                f"the schema is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters"
            )
        return Grammar(LLMatcher(self.load(), text, log_level=0), self.load(), self._size)

    def _call_rule(self, name: str, arguments_rule: str, dialect: Dialect, opened: bool) -> str:
        before, _, after = dialect.spell(name, None).rpartition("null")
        body = f"{json.dumps(before)} {arguments_rule} {json.dumps(after)}"
        if dialect.call_is_bare:
            return body
        opening, closing = map(self._literal, dialect.call)
        if dialect.call_is_named:
            opening = f"{json.dumps(name)} {opening}"
        ending = f"{LINE_BREAK} {closing}" if closing else ""
        return " ".join(["" if opened else opening, LINE_BREAK, body, ending])

    def _literal(self, text: str) -> str:
        token_id = self._tokenizer.id_of(text)
        return f"<[{token_id}]>" if token_id is not None else json.dumps(text) if text else ""
