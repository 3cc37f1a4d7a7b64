"""The engine's thread. It alone touches the scheduler, the caches and the model."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import torch

from inlaid.errors import InlaidError, one_line
from inlaid.models import Model
from inlaid.prompt import Span
from inlaid.results import Delta
from inlaid.runtime.encoding import EncoderCache
from inlaid.runtime.memory import MemoryPlan
from inlaid.runtime.request import Request, Sink
from inlaid.runtime.runner import Runner
from inlaid.runtime.scheduler import Chunk, Scheduler
from inlaid.runtime.sequence import Sequence
from inlaid.runtime.turns import turn

log = logging.getLogger("inlaid")


class Worker:
    def __init__(self, model: Model, plan: MemoryPlan, threads: int) -> None:
        self.scheduler = Scheduler(
            plan.pages, max_running=plan.sequences, window=model.decoder.window
        )
        self.encoded = EncoderCache(model.encoders, plan.encoder_cache)
        self._runner = Runner(model, plan.pages, self.scheduler.windows.pool.size, self.encoded)
        self._threads = threads
        self._active: dict[Sequence, tuple[Request, Sink]] = {}
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None closes.
        self._suspects: set[Sequence] = set()
        self._closed = False
        self._closing = threading.RLock()  # So that nothing is submitted behind the None.
        self._thread = threading.Thread(target=self._serve, name="inlaid-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, sink: Sink) -> None:
        with self._closing:
            if self._closed:
                raise InlaidError("the engine is closed")
            self._inbox.put(partial(self._begin, request, sink))

    def cancel(self, request: Request) -> None:
        """Takes effect within a step. Does nothing if the request has ended."""
        self._inbox.put(partial(self._end, request.sequence))

    def close(self) -> None:
        """Requests still under way end in an error."""
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        torch.set_num_threads(self._threads)
        while self._read_inbox():
            try:
                with turn():
                    self._step()
            except Exception as error:  # A fault of ours that no single request can be blamed for.
                self._fail(list(self._active), error)
        self._fail(list(self._active), InlaidError("the engine was closed before the answer ended"))
        del self._runner, self.encoded

    def _read_inbox(self) -> bool:
        while not self._active or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            message()
            del message  # Or the last request's media would be kept for as long as we wait.
        return True

    def _step(self) -> None:
        plan = self.scheduler.schedule(self.encoded)
        suspects, self._suspects = self._suspects, set()
        batches = [[chunk] for chunk in plan.chunks if chunk.sequence in suspects]
        batches.append([chunk for chunk in plan.chunks if chunk.sequence not in suspects])
        for chunks in filter(None, batches):
            self._decode(chunks)
        self._encode(plan.encode)

    def _decode(self, chunks: list[Chunk]) -> None:
        try:
            rows = iter(self._runner.run(chunks))
        except Exception as error:
            if len(chunks) == 1:
                self._fail([chunks[0].sequence], error)
                return
            for sequence, _, _ in chunks:  # Each runs alone in the next step, to find the culprit.
                self.scheduler.rewind(sequence)
                self._suspects.add(sequence)
            return
        for chunk in chunks:
            self.scheduler.advance(chunk)
            sequence = chunk.sequence
            request, _ = self._active[sequence]
            try:
                logits = next(rows) if chunk.is_last else None
                if chunk.start < (total := len(sequence.prompt.token_ids)):
                    request.report("Reading", min(chunk.end, total), total)
                if logits is not None:
                    self._send(sequence, request.step(logits))
            except Exception as error:
                self._fail([sequence], error)

    def _encode(self, span: Span | None) -> None:
        try:
            if not self.encoded.advance(span):
                return
        except Exception as error:
            self._fail(list(self._waiting_for(span)), error)
            return
        running = self.scheduler.running
        self.encoded.trim({needed.digest for s in running for needed in self.scheduler.upcoming(s)})
        for sequence, own in self._waiting_for(span).items():
            self._active[sequence][0].report("Reading", own.end - 1, len(sequence.prompt.token_ids))

    def _waiting_for(self, span: Span | None) -> dict[Sequence, Span]:
        return {
            sequence: own
            for sequence in self.scheduler.running
            for own in self.scheduler.upcoming(sequence)
            if span and own.digest == span.digest
        }

    def _begin(self, request: Request, sink: Sink) -> None:
        self._active[request.sequence] = request, sink
        self.scheduler.add(request.sequence)

    def _end(self, sequence: Sequence) -> None:
        if self._active.pop(sequence, None):
            self.scheduler.remove(sequence)

    def _send(self, sequence: Sequence, event: Delta | InlaidError) -> None:
        _, sink = self._active[sequence]
        if isinstance(event, InlaidError) or event.reply:
            self._end(sequence)
        try:
            sink(event)
        except RuntimeError:  # Its event loop has closed, so nobody is listening.
            self._end(sequence)

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        if isinstance(error, InlaidError):
            kind, message = type(error), str(error)
        else:
            log.debug("a request failed inside the engine", exc_info=error)
            kind, message = InlaidError, f"the model failed on this request: {one_line(error)}"
        for sequence in sequences:
            failure = kind(message)  # Each caller raises its own.
            failure.__cause__ = error
            self._send(sequence, failure)
