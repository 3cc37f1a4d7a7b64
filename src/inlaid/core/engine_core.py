"""The engine's loop, and the life of a request in it. One thread runs the loop, and it alone
touches the scheduler, the caches and the model.

1. Submit. `submit` puts a task in the inbox from any thread, and `_begin` gives its sequence to the
   scheduler.
2. Step. `_step` asks the scheduler for a plan. `_decode` runs the plan's chunks on the model, and
   `_encode` then gives one encoder a slice of time.
3. Deliver. `_sample` draws a token from each sequence's logits. `_take` gives it to the task, which
   appends it and returns an event, and `_send` passes that to the task's sink, which wakes the
   caller. If the step held a draft, `_verify` goes on to the next row while the draft is right.
   Where the model has a draft head, `_guess` then runs it for the next step.
4. End. `_end` frees a sequence's pages when its task has finished, or `cancel` was called.
5. Fail. `_fail` ends a task with an error. If a step of several sequences fails, each runs alone in
   the next step, so that only the culprit's request fails.
"""

import atexit
import logging
import threading
import time
import traceback
from collections.abc import Callable, Generator
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from inlaid import progress
from inlaid.core.turns import give_way, turn
from inlaid.errors import InlaidError, one_line
from inlaid.execution.drafting import DraftRunner
from inlaid.execution.encoding import SLICE_SECONDS, EncoderRunner
from inlaid.execution.executor import ModelExecutor
from inlaid.execution.runner import ModelRunner, Output, Outputs, PoolingRunner
from inlaid.models import EncoderModel, Model
from inlaid.ops.sampling import NOT_FINITE, Draw, Sampled
from inlaid.prompt import Span
from inlaid.scheduling.memory import MemoryPlan
from inlaid.scheduling.scheduler import STEP_TOKENS, Chunk, Scheduler
from inlaid.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from inlaid.execution.parallel.group import WorkerGroup

log = logging.getLogger("inlaid")

PREFAULT_BYTES = 32 << 20  # Of the KV cache, which an idle engine keeps ready.
THREAD_NAME = "inlaid-engine"
CLOSED_EARLY = "the engine was closed before the answer ended"

Event = TypeVar("Event", covariant=True)


class Task(Protocol[Event]):
    """A sequence, and what becomes of the model's outputs for it.

    A task may have a method `draw`, which returns the `Draw` of its next token. It is then sampled
    with the rest of its batch, and `step` is given the `Sampled` in place of logits.
    """

    sequence: Sequence
    report: progress.Callback
    finished: bool

    def step(self, output: Any, /) -> Event | Generator[None, None, Event] | None:
        """Take logits and append a token, or take a pooled row. The last step has an event, or an
        epilogue: long work that pauses often, and returns the event."""


# Called on the engine's thread, with each of a task's events, or with the error that ends it.
Sink = Callable[[Any], None]


class _Row(NamedTuple):
    """A row of a step's outputs, and the tokens that count as computed once it is taken."""

    chunk: Chunk
    row: int


class EngineCore:
    def __init__(
        self, model: Model | EncoderModel, plan: MemoryPlan, *, workers: "WorkerGroup | None" = None
    ) -> None:
        state, causal = model.spec.state, model.spec.causal
        self.scheduler = Scheduler(
            *(plan.pages, STEP_TOKENS, plan.sequences, state.window, causal, state.rewind_unit),
            *(bool(state.slot_bytes), model.spec.two_way_tokens),
        )
        self.workers = workers
        self._prefault_pages = PREFAULT_BYTES // max(1, state.page_bytes)
        self._ops = model.ops
        self._encoders = EncoderRunner(model.encoders, plan.encoder_cache, model.ops)
        self.encoded = self._encoders.cache
        self._runner: ModelRunner | PoolingRunner
        self._drafts: DraftRunner | None = None
        if isinstance(model, Model):
            pages = plan.pages, self.scheduler.windows.pool.size, self.scheduler.snapshots.pool.size
            executor = ModelExecutor(model, *pages)
            self._drafts = drafts = DraftRunner.of(model.decoder, plan.pages)
            self._runner = ModelRunner(model, executor, self._encoders, workers, give_way, drafts)
            if workers:
                workers.begin(*pages)
        else:
            self._runner = PoolingRunner(model.ops, self._encoders)
        # Callers' threads compose speech prompts with it.
        self.speaker = model.speaker if isinstance(model, Model) else None
        self._active: dict[Sequence, tuple[Task[object], Sink]] = {}
        # The epilogues of active tasks, which have left the scheduler. Oldest first.
        self._epilogues: dict[Sequence, Generator[None, None, object]] = {}
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None closes.
        self._suspects: set[Sequence] = set()  # Their step failed: each runs alone next, undrafted.
        self._is_serving = True
        self._logged: set[str] = set()
        self.retried_steps = 0
        self.failure = ""  # Why the thread has ended, if nobody closed it.
        self.closed = threading.Event()
        self._closing = threading.RLock()  # So that nothing is submitted behind the None.
        self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
        _open_cores.add(self)
        self._thread.start()

    def submit(self, task: Task[object], sink: Sink) -> None:
        with self._closing:
            self.require_open()
            self._inbox.put(partial(self._begin, task, sink))

    def require_open(self) -> None:
        if self.closed.is_set():
            raise InlaidError(self.failure or "the engine is closed")

    def cancel(self, task: Task[object]) -> None:
        """Takes effect within a step. Does nothing if the task has ended."""
        self._inbox.put(partial(self._end, task.sequence))

    def stop(self) -> None:
        """Begin to close, without waiting. Requests still under way end in an error."""
        with self._closing:
            if not self.closed.is_set():
                self.closed.set()
                self._inbox.put(None)

    def close(self, seconds: float | None = None) -> None:
        """Stop, and wait until the model is freed, for at most `seconds`.

        Another engine's thread does not wait, since it may hold the turn that this one needs.
        """
        self.stop()
        if threading.current_thread().name != THREAD_NAME:
            self._thread.join(seconds)

    def _serve(self) -> None:
        """The loop. Its handlers catch `BaseException`, since a panic in a Rust library is one."""
        try:
            self._ops.enter_thread()
            while self._read_inbox():
                try:
                    with turn():
                        self._step()
                except BaseException as error:  # No single request can be blamed for it.
                    self._fail(list(self._active), error)
        except BaseException as error:
            self.failure = f"the engine has stopped after a {type(error).__name__}; load it again"
            self._log_once("the engine has stopped", error)
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        """Ends every request without the scheduler, which may be what has failed."""
        self.stop()
        self._is_serving = False
        while not self._inbox.empty():
            if message := self._inbox.get():
                message()
        for _, sink in self._active.values():
            self._tell(sink, InlaidError(self.failure or CLOSED_EARLY))
        self._active.clear()
        self._epilogues.clear()
        self._runner.close()
        del self._runner, self._drafts, self._encoders, self.encoded, self._ops
        self.speaker = None
        _open_cores.discard(self)

    def _read_inbox(self) -> bool:
        while not self._active or not self._inbox.empty():
            self._prefault()
            if (message := self._inbox.get()) is None:
                return False
            message()
            del message  # Or the last request's media would be kept for as long as we wait.
        return True

    def _prefault(self) -> None:
        """While idle, readies the pages that the next prompt will take. In a virtual machine, the
        first write to a page can cost a good part of computing its tokens."""
        while isinstance(self._runner, ModelRunner) and self._inbox.empty():
            if (page := self.scheduler.pool.to_prefault(self._prefault_pages)) is None:
                return
            self._runner.prefault(page)

    def _step(self) -> None:
        plan = self.scheduler.schedule(self.encoded)
        suspects, self._suspects = self._suspects, set()
        batches: dict[object, list[Chunk]] = {}
        for chunk in plan.chunks:
            alone = chunk.sequence in suspects
            key = chunk.sequence if alone else self._runner.kind(chunk)
            batches.setdefault(key, []).append(chunk)
        started = time.perf_counter()
        for chunks in batches.values():
            self._decode(chunks, may_draft=chunks[0].sequence not in suspects)
        self._encode(plan.encode, owed=time.perf_counter() - started)
        if self._epilogues:
            self._conclude(next(iter(self._epilogues)))

    def _decode(self, chunks: list[Chunk], may_draft: bool) -> None:
        try:
            is_decode = all(chunk.is_decode for chunk in chunks)
            if is_decode and may_draft:
                chunks = self.scheduler.add_drafts(chunks)
            started = time.perf_counter()
            outputs = self._runner.run(chunks)
        except BaseException as error:
            if len(chunks) == 1 and not chunks[0].sequence.draft:
                self._fail([chunks[0].sequence], error)
                return
            self.retried_steps += 1
            self._log_once("a step of several requests failed, so each is run alone", error)
            for chunk in chunks:
                self._retry_alone(chunk.sequence)
            return
        undrafted = None  # The seconds that a decode step would have taken without its drafts.
        if is_decode:
            seconds, cost = time.perf_counter() - started, self.scheduler.row_cost
            cost.observe(len(outputs), seconds)
            undrafted = seconds * cost.of(len(chunks)) / cost.of(len(outputs))

        due: list[_Row] = []
        row = 0
        for chunk in chunks:
            sequence, start, end = chunk
            if not chunk.is_last:
                self._take(chunk, None)
                continue
            due.append(_Row(Chunk(sequence, start, end - len(sequence.draft)), row))
            row += 1 + len(sequence.draft)
            if sequence.drafter:
                sequence.drafter.drafted += len(sequence.draft)
        while due:  # Each round takes one more token of every draft that still stands.
            due = [after for own in self._sample(outputs, due) if (after := self._verify(*own))]
        if self._drafts and not chunks[0].sequence.pooling:
            self._guess(self._drafts, chunks, undrafted)

    def _guess(self, drafts: DraftRunner, chunks: list[Chunk], undrafted: float | None) -> None:
        wanted, depth = self.scheduler.plan_guesses(chunks)
        started = time.perf_counter()
        try:
            guesses = drafts.guess(wanted, depth)
        except BaseException as error:  # No answer depends on a guess.
            self._log_once("the draft head failed", error)
            return
        if depth and undrafted:
            self.scheduler.head_cost.observe((time.perf_counter() - started) / depth / undrafted)
        for sequence, tokens in guesses.items():
            assert sequence.drafter
            sequence.drafter.head.offer(tokens)

    def _sample(self, outputs: Outputs, due: list[_Row]) -> list[tuple[_Row, Output | Sampled]]:
        """What each row's task is to be given. Those that draw are sampled in one call."""
        given: list[tuple[_Row, Output | Sampled]] = []
        draws: dict[_Row, Draw] = {}
        for own in due:
            task, _ = self._active[own.chunk.sequence]
            try:
                if draw := getattr(task, "draw", None):
                    draws[own] = draw()
                else:
                    given.append((own, outputs[own.row]))
            except BaseException as error:
                self._fail([own.chunk.sequence], error)
        if draws:
            rows = [own.row for own in draws]
            given += zip(draws, self._ops.sample(outputs, rows, [*draws.values()]), strict=True)
        return given

    def _verify(self, own: _Row, output: Output | Sampled) -> _Row | None:
        """Hands a row's output to its task. If that is the drafted token, the next row is due."""
        sequence, _, end = own.chunk
        if not sequence.draft:
            self._take(own.chunk, output)
            return None
        assert sequence.drafter
        assert isinstance(output, Sampled)
        if output.token == NOT_FINITE:  # The overflow may be that of a drafted token.
            self._retry_alone(sequence)
            return None
        is_accepted = output.token == sequence.draft.pop(0)
        sequence.drafter.accepted += is_accepted
        self._take(own.chunk, output)
        if sequence not in self._active:
            return None
        if not is_accepted:
            self.scheduler.rewind(sequence)
            return None
        return _Row(Chunk(sequence, end, end + 1), own.row + 1)

    def _take(self, chunk: Chunk, output: Output | Sampled | None) -> None:
        """Counts a chunk as computed, and sends what its task makes of the output."""
        self.scheduler.advance(chunk)
        sequence = chunk.sequence
        task, _ = self._active[sequence]
        try:
            if chunk.start < (total := len(sequence.prompt.token_ids)):
                task.report("Reading", min(chunk.end, total), total)
            event = None if output is None else task.step(output)
            if isinstance(event, Generator):
                self.scheduler.remove(sequence)
                self._epilogues[sequence] = event
            elif event is not None:
                self._send(sequence, event)
        except BaseException as error:
            self._fail([sequence], error)

    def _retry_alone(self, sequence: Sequence) -> None:
        self.scheduler.rewind(sequence)
        self._suspects.add(sequence)

    def _encode(self, span: Span | None, owed: float) -> None:
        try:
            if not self._encoders.advance(span, owed):
                return
        except BaseException as error:
            self._fail(list(self._waiting_for(span)), error)
            return
        running = self.scheduler.running
        self.encoded.trim({needed.digest for s in running for needed in self.scheduler.upcoming(s)})
        for sequence, own in self._waiting_for(span).items():
            self._active[sequence][0].report("Reading", own.end - 1, len(sequence.prompt.token_ids))

    def _conclude(self, sequence: Sequence) -> None:
        """Gives an epilogue a slice of time. Only the oldest runs, so only one holds memory."""
        deadline = time.perf_counter() + SLICE_SECONDS
        try:
            while time.perf_counter() < deadline:
                next(self._epilogues[sequence])
        except StopIteration as finished:
            self._send(sequence, finished.value)
        except BaseException as error:
            self._fail([sequence], error)

    def _waiting_for(self, span: Span | None) -> dict[Sequence, Span]:
        return {
            sequence: own
            for sequence in self.scheduler.running
            for own in self.scheduler.upcoming(sequence)
            if span and own.digest == span.digest
        }

    def _begin(self, task: Task[object], sink: Sink) -> None:
        self._active[task.sequence] = task, sink
        if self._is_serving:
            self.scheduler.add(task.sequence)

    def _end(self, sequence: Sequence) -> None:
        if self._is_serving and sequence in self._active:
            if not self._epilogues.pop(sequence, None):
                self.scheduler.remove(sequence)
            del self._active[sequence]  # Last, so that it is still told if the scheduler fails.

    def _send(self, sequence: Sequence, event: object) -> None:
        task, sink = self._active[sequence]
        if isinstance(event, InlaidError) or task.finished:
            self._end(sequence)
        if not self._tell(sink, event):
            self._end(sequence)

    def _tell(self, sink: Sink, event: object) -> bool:
        try:
            sink(event)
        except RuntimeError:  # Its event loop has closed, so nobody is listening.
            return False
        return True

    def _log_once(self, what: str, error: BaseException) -> None:
        """A fault is logged by its type and stack, since its message could quote a request."""
        stack = "".join(traceback.format_tb(error.__traceback__))
        if (entry := f"{what}: {type(error).__name__} in\n{stack}") not in self._logged:
            self._logged.add(entry)
            log.error(entry)

    def _fail(self, sequences: list[Sequence], error: BaseException) -> None:
        if isinstance(error, InlaidError):
            error_type, message = type(error), str(error)
        else:
            log.debug("a request failed inside the engine", exc_info=error)
            error_type = InlaidError
            message = f"the model failed on this request: {one_line(error)}"
        for sequence in sequences:
            failure = error_type(message)  # Each caller raises its own.
            failure.__cause__ = error
            self._send(sequence, failure)


_open_cores: set[EngineCore] = set()


@atexit.register
def _close_all() -> None:
    """The interpreter must not end while a kernel runs."""
    for core in list(_open_cores):
        core.close()
