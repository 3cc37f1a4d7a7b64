"""One answer in the making: logits in, deltas out."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from inlaid import progress
from inlaid.errors import InlaidError
from inlaid.prompt import ROWS, Prompt, Tokenizer
from inlaid.results import Delta, FinishReason, Reply
from inlaid.runtime.sampler import Logits, Sampler, top_logprobs
from inlaid.runtime.sampling import Sampling
from inlaid.runtime.sequence import Sequence
from inlaid.runtime.text import Detokenizer, MarkerScanner

# Called on the engine's thread. The last event is an error, or a delta with the reply.
Sink = Callable[[Delta | InlaidError], None]


class Request:
    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        tokenizer: Tokenizer,
        eos_ids: Collection[int],
        context: int,
        started: float,
    ) -> None:
        self.sequence = Sequence(prompt)
        self.report = progress.listener.get()
        self._sampling = sampling
        self._eos_ids = eos_ids
        self._max_tokens = min(sampling.max_tokens or context, context - len(prompt.token_ids))
        has_ids = not any(span.modality == ROWS for span in prompt.spans)
        self._sampler = Sampler(sampling, prompt.token_ids if has_ids else (), eos_ids)
        self._detokenizer = Detokenizer(tokenizer.decode)
        self._stops = MarkerScanner(sampling.stop)
        self._deltas: list[Delta] = []
        self._started = started
        self._timings = {"prepared": time.perf_counter() - started}

    def step(self, logits: Logits) -> Delta:
        """Choose the next token, and append it to the sequence."""
        sampling, token = self._sampling, self._sampler(logits)
        self.sequence.token_ids.append(token)
        self._timings.setdefault("first_token", time.perf_counter() - self._started)
        count = len(self._deltas) + 1

        ended = token in self._eos_ids and not sampling.ignore_eos
        reason: FinishReason | None = None
        if ended or count >= self._max_tokens:
            reason = "stop" if ended else "length"
        text = "" if ended else self._detokenizer.add(token)
        if reason:
            text += self._detokenizer.pending()
        if count >= sampling.min_tokens:
            text, stop = self._stops.add(text)
            if stop:
                reason = "stop"
            elif reason:
                text += self._stops.held

        wanted = sampling.top_logprobs
        logprobs = None if wanted is None else [top_logprobs(logits, wanted, token)]
        delta = Delta(text=text, token_ids=[token], logprobs=logprobs)
        self._deltas.append(delta)
        return replace(delta, reply=self._reply(reason)) if reason else delta

    def _reply(self, reason: FinishReason) -> Reply:
        deltas, prompt_tokens = self._deltas, len(self.sequence.prompt.token_ids)
        return Reply(
            text="".join(delta.text for delta in deltas),
            token_ids=self.sequence.token_ids[prompt_tokens:],
            finish_reason=reason,
            prompt_tokens=prompt_tokens,
            cached_tokens=self.sequence.cached_tokens,
            timings=self._timings | {"total": time.perf_counter() - self._started},
            logprobs=[entry for delta in deltas for entry in delta.logprobs or ()] or None,
        )
