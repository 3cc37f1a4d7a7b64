"""Holds an answer to a JSON schema or to a tool call, through llguidance."""

import json
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from inlaid.drafts import Guess
from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.prompt import Tokenizer, ToolCallFormat, Tools
from inlaid.prompt.call_format import RuleWriter
from inlaid.results import ToolCall

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from inlaid.sampling.schema import Constraint

SMALL_GRAMMAR_CHARACTERS = 4096  # A larger grammar is first compiled in a child process.
# With white space left free, a small model can write nothing else until its tokens run out.
STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
LINE_BREAK = r'"\n"?'  # Some models set a call's markers on lines of their own.
_JSON_PIECE = re.compile(r'("(?:\\.?|[^"\\])*+"?)|([,:])|\s', re.DOTALL)
# Masks are made on the engine's thread. Over the answers of one job, they may take this much
# processor time on average, and that much more at a stretch.
MASK_SECONDS = 0.05
MASK_BURST_SECONDS = 0.5


@dataclass
class Rules:
    """The part of a grammar that all answers of one job share."""

    tokens: "LLTokenizer"
    vocab_size: int
    constraints: "Sequence[Constraint]"
    spare_seconds: float = MASK_BURST_SECONDS


class Grammar:
    """One answer's state in its grammar, which says what tokens may come next."""

    def __init__(self, matcher: "LLMatcher", rules: Rules) -> None:
        self._matcher = matcher
        self._is_borrowed = False  # The matcher is another grammar's, until it has to change.
        self._rules = rules
        self.written = ""  # The part of the JSON that came before the grammar took over.
        self._sets = [entry.sets for entry in rules.constraints if entry.sets]
        self._check()

    @property
    def vocab_size(self) -> int:
        return self._rules.vocab_size

    def fork(self) -> "Grammar":
        """A copy for one answer. It is cheap: the matcher is copied at its first use."""
        twin = copy(self)
        twin._is_borrowed, twin._sets = True, [guard.copy() for guard in self._sets]
        return twin

    def after(self, text: str, first: Sequence[int] = ()) -> "Grammar | None":
        """A copy that has read the tokens `first`, and `text`; None if they break the grammar."""
        twin, tokens = self.fork(), [*first, *self._rules.tokens.greedy_tokenize(text)]
        if not twin._own_matcher().consume_tokens(tokens):
            return None
        twin.written += text
        for guard in twin._sets:
            guard.add(text.encode())
        return twin

    def continuing(
        self, written: str, call_format: ToolCallFormat, tokenizer: Tokenizer
    ) -> "Grammar":
        """The state after `written`, the beginning of the answer that the caller supplied.

        If that is not the beginning of the JSON, as in "Here it is:", all of the JSON follows.
        """
        text = _JSON_PIECE.sub(_respace, written)
        if written.endswith((",", ":")):  # The model writes the space that follows.
            text = text.removesuffix(" ")
        is_call = text.startswith(call_format.call[0])
        marker = tokenizer.id_of(call_format.call[0] if is_call else call_format.text_opening)
        first = [] if marker is None else [marker]
        if grammar := self.after(text.removeprefix(call_format.call[0]) if first else text, first):
            return grammar
        if is_call or text.startswith(("{", "[")):
            raise InputError("the last message cannot be continued: it already breaks the schema")
        return self.after("", first) or self

    def allowed(self) -> NDArray[np.bool_]:
        rules, started = self._rules, time.thread_time()
        if rules.spare_seconds < 0:
            raise InputError("the schema takes too long to enforce at each token; simplify it")
        bits = np.frombuffer(self._own_matcher().compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=rules.vocab_size, bitorder="little").view(bool)
        for guard in (guard for guard in self._sets if guard.is_in_set):
            candidates = np.flatnonzero(allowed).tolist()
            repeats = [i for i in candidates if not guard.allows(rules.tokens.decode_bytes([i]))]
            if len(repeats) < len(candidates):  # If nothing else is left, the check will tell.
                allowed[repeats] = False
        spare = min(rules.spare_seconds + MASK_SECONDS, MASK_BURST_SECONDS)
        rules.spare_seconds = spare - (time.thread_time() - started)
        return allowed

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        if self._rules.spare_seconds < 0:
            return []
        started = time.thread_time()
        tokens = self._own_matcher().compute_ff_tokens()
        self._rules.spare_seconds -= time.thread_time() - started
        return tokens

    def advance(self, token_id: int) -> bool:
        """Consumes a token, and returns whether the grammar is complete."""
        started = time.thread_time()
        self._own_matcher().consume_token(token_id)
        self._check()
        for guard in self._sets:
            guard.add(self._rules.tokens.decode_bytes([token_id]))
        self._rules.spare_seconds -= time.thread_time() - started
        return self._matcher.is_stopped()

    def faults(self, text: str | None, calls: Sequence[ToolCall]) -> Iterator[str]:
        """A warning for the finished `text`, and for each call, that fails its check."""
        written = [(c["function"]["name"], c["function"]["arguments"]) for c in calls]
        checkers = {entry.function: entry.checker for entry in self._rules.constraints}
        for name, value in written or [(None, None if text is None else self.written + text)]:
            if value and (checker := checkers.get(name)) and (fault := checker.fault(value)):
                yield f"the call of {name} {fault}" if name else f"the answer {fault}"

    def _own_matcher(self) -> "LLMatcher":
        if self._is_borrowed:
            self._matcher, self._is_borrowed = self._matcher.deep_copy(), False
        return self._matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().split("\n")[0][:300]
            cause = re.sub(r"^at \d+\(\d+\): ", "", cause)  # A place in our grammar, not in theirs.
            raise InputError(f"the schema or the tools' parameters cannot be enforced: {cause}")


class ForcedTokens:
    """Drafts the tokens that a grammar forces. Its owner sets `grammar` to the one in effect."""

    def __init__(self) -> None:
        self.grammar: Grammar | None = None

    def follow(self, token: int) -> None:
        pass

    def guesses(self) -> Iterator[Guess]:
        return ((token, 1.0) for token in (self.grammar.forced() if self.grammar else ()))


class Vocabulary:
    """Compiles grammars over the model's tokens. Their table of bytes is built at first use."""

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
        self, schema: Mapping[str, Any] | None, tools: Tools, call_format: ToolCallFormat
    ) -> Grammar | None:
        """The grammar of the whole answer, or None if nothing binds it. If only strict tools do, it
        is the grammar of a call after its opening marker."""
        free = schema is None and not tools.required
        if free and not tools.strict:
            return None
        from inlaid.sampling.schema import Constraint, check_size  # Slow to import.

        # Each schema is a rule of its own, so that its references resolve within it.
        constraints = [] if schema is None or tools.required else [Constraint.of(schema)]
        choices = [f"{self._literal(call_format.text_opening)} json_0"] * len(constraints)
        functions = [tool["function"] for tool in tools.allowed]
        check_size(json.dumps([function.get("parameters") for function in functions]))
        for function in functions:
            name = function["name"]
            choices.append(
                self._call_rule(name, f"json_{len(constraints)}", call_format, opened=free)
            )
            parameters = function.get("parameters") or {"additionalProperties": False}
            opening = call_format.around_arguments(name)[0].lstrip("[{")
            whole = {"type": "object", **parameters}
            constraints.append(Constraint.of(whole, name, opening, call_format.writes_json))
        return self._compile(" | ".join(choices), constraints, call_format)

    def _compile(
        self, start: str, constraints: "Sequence[Constraint]", call_format: ToolCallFormat
    ) -> Grammar:
        from llguidance import LLMatcher

        from inlaid.sampling.schema import LONG_TEXT, check_size, rehearse

        relaxed = [entry.relaxed for entry in constraints]

        def rules(literal: Callable[[str], str]) -> list[str]:
            writer = RuleWriter(literal, STYLE)
            for number, entry in enumerate(constraints):
                own = call_format if entry.function else ToolCallFormat()
                try:
                    body = own.arguments_rule(entry.relaxed.schema.document(), writer)
                except RecursionError:
                    raise InputError(
                        "the tools' parameters nest too deeply; flatten them"
                    ) from None
                writer.define(f"json_{number}", body)
            return writer.rules

        text = "\n".join([f"start: {start}", *rules(self._literal)])
        check_size(text)
        if len(text) > LONG_TEXT or any(entry.may_spell_out for entry in relaxed):
            # Or llguidance would work out all of a fixed stretch in one step.
            text = f'%llguidance {{"no_forcing": true}}\n{text}'
        if len(text) > SMALL_GRAMMAR_CHARACTERS or any(entry.may_be_costly for entry in relaxed):
            any_schema = " | ".join(f"json_{i}" for i in range(len(relaxed)))
            rehearse("\n".join([f"start: {any_schema}", *rules(json.dumps)]))
        tokens = self.load()
        return Grammar(LLMatcher(tokens, text, log_level=0), Rules(tokens, self._size, constraints))

    def _call_rule(
        self, name: str, arguments_rule: str, call_format: ToolCallFormat, opened: bool
    ) -> str:
        body = call_format.body_rule(name, arguments_rule, opened)
        if call_format.call_is_bare:
            return body
        opening, closing = map(self._literal, call_format.call)
        if call_format.call_is_named:
            opening = f"{json.dumps(name)} {opening}"
        ending = f"{LINE_BREAK} {closing}" if closing else ""
        return " ".join(["" if opened else opening, LINE_BREAK, body, ending])

    def _literal(self, text: str) -> str:
        token_id = self._tokenizer.id_of(text)
        return f"<[{token_id}]>" if token_id is not None else json.dumps(text) if text else ""


def _respace(piece: re.Match[str]) -> str:
    """Keeps a JSON string, spaces a separator as `STYLE` does, and drops other white space."""
    return piece[1] or (f"{piece[2]} " if piece[2] else "")
