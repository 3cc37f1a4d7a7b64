"""Simulates many cores, from a trace of each parallel loop's tasks.

    python -m benchmarks.many_cores --photo PHOTO

An engine cuts its work as it would for N threads, but one thread does all the tasks, and times each
in CPU time. They are then dealt to N simulated cores as csrc/program.cpp deals them. Efficiency is
the time of an engine with one thread, over N times the simulated time.

Counted: cores that wait for a loop's last task, work that threads repeat or that finer tasks add,
all that runs between the loops (Python, tokenizing, decoding a picture), and the latencies below.
Left out: memory bandwidth, rows that move between the cores' caches, and lower clocks under load.
So each figure is an upper bound, and says little of decoding, which waits on memory.

`--check` also times the loads on this machine's own cores, to set beside their simulation.
"""

import argparse
import heapq
import io
import os
import random
import statistics
import time
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import PIL.Image

from benchmarks.race import loads
from inlaid import Engine, Image
from inlaid.media import spreading
from inlaid.models.defaults import CHAT_MODEL
from inlaid.ops import _native

# Assumed latencies, in seconds.
LINE = 100e-9  # For a cache line to move between two cores of a large chip.
STEAL = 2 * LINE  # To read another thread's queue, and then write it.
OFFER = 5e-6  # From one program's end until workers are in the next.
SPIN, WAKE = 2e-3, 100e-6  # Workers sleep after SPIN without work, and take WAKE to return.
NEW_THREAD = 100e-6  # For Python to start one.

SERIAL = "serial"


class Loop(NamedTuple):
    op: str
    tasks: np.ndarray  # In seconds, as are the set-ups.
    set_ups: np.ndarray = np.zeros(0)
    group_tasks: int = 1

    def simulate(self, arrivals):
        """When the loop ends, given when each core arrives."""
        cores, tasks, set_ups = len(arrivals), self.tasks.tolist(), self.set_ups.tolist()
        if not tasks:
            return 0.0
        bounds = [len(tasks) * core // cores for core in range(cores + 1)]
        queues = [deque(range(*share)) for share in pairwise(bounds)]
        # When each core is free, how many queues it has found empty, and its set-up's group.
        free = sorted((arrival, core, 0, None) for core, arrival in enumerate(arrivals))
        left, end = len(tasks), 0.0
        while left:
            now, core, emptied, group = heapq.heappop(free)
            if queue := queues[(core + emptied) % cores]:
                task, left = queue.pop() if emptied else queue.popleft(), left - 1
                if set_ups and group != task // self.group_tasks:
                    now += set_ups[group := task // self.group_tasks]
                now += tasks[task] + STEAL * bool(emptied)
                end = max(end, now)
            else:
                now, emptied = now + LINE, emptied + 1
            heapq.heappush(free, (now, core, emptied, group))
        # The barrier: each core that had a task adds to one counter in turn.
        return end + (min(cores, len(tasks)) + 1) * LINE * (cores > 1)


@dataclass
class Region:
    """Loops that run without a break, and what their caller does alone."""

    before: float
    loops: list[Loop]
    meanwhile: float = 0.0  # After starting them, and before it joins in.
    has_new_threads: bool = False


def simulate(regions, cores):
    """The seconds that each op takes on so many cores."""
    seconds = Counter()
    for region in regions:
        seconds[SERIAL] += region.before + OFFER * (cores > 1)
        workers = [
            NEW_THREAD * core if region.has_new_threads else WAKE * (region.before > SPIN)
            for core in range(1, cores)
        ]
        now = 0.0
        for loop in region.loops:
            taken = loop.simulate([max(0.0, at - now) for at in (region.meanwhile, *workers)])
            seconds[loop.op] += taken
            now += taken
        seconds[SERIAL] += max(0.0, region.meanwhile - now)
    return seconds


class Tracer:
    """Stands in for the kernels' pool and the media's threads. Other time is the process's own."""

    def trace(self, call):
        self._regions, self._started, self._resumed = [], None, time.process_time()
        with (
            patch.object(_native.Program, "run", lambda program: self._run(program)),
            patch.object(_native.Program, "start", lambda program: self._start(program)),
            patch.object(_native.Program, "finish", lambda _: self._finish()),
            patch.object(spreading, "for_each", self._for_each),
        ):
            call()
        self._add(list)
        return self._regions

    def _run(self, program):
        self._add(
            lambda: [
                Loop(op.removeprefix("add_"), np.array(tasks) / 1e9, np.array(set_ups) / 1e9, group)
                for op, tasks, set_ups, group in program.trace(time.thread_time_ns)
            ]
        )

    def _start(self, program):
        self._run(program)
        self._started = self._regions[-1]

    def _finish(self):
        if self._started:
            now = time.process_time()
            self._started.meanwhile, self._started, self._resumed = now - self._resumed, None, now

    def _for_each(self, function, parts):
        def timed(part):
            start = time.thread_time()
            function(part)
            return time.thread_time() - start

        self._add(lambda: [Loop("resize", np.array([timed(part) for part in parts]))])
        self._regions[-1].has_new_threads = True

    def _add(self, run):
        self._finish()
        self._regions.append(Region(time.process_time() - self._resumed, run()))
        self._resumed = time.process_time()


def prompt_of(tokens):
    return random.choices(range(1000, 30_000), k=tokens)


def photo(engine, path):
    """Noise makes every tile new to the caches."""
    pixels, jpeg = np.asarray(PIL.Image.open(path).convert("RGB")), io.BytesIO()
    noise = np.random.default_rng().integers(2, size=pixels.shape, dtype=np.uint8)
    PIL.Image.fromarray(pixels ^ noise).save(jpeg, "JPEG", quality=95)
    return lambda: engine.chat([Image(jpeg.getvalue()), loads.QUESTION], max_tokens=1)


def prefill(engine, _):
    prompt = prompt_of(loads.LONG_PROMPT_TOKENS)
    return lambda: engine.generate(prompt, max_tokens=1)


def decode(engine, _):
    prompt = prompt_of(2)
    return lambda: engine.generate(prompt, max_tokens=loads.ANSWER_TOKENS, ignore_eos=True)


def report(name, engines, args):
    """Thread counts take turns, and each ratio is the median of its rounds."""
    load = globals()[name]
    simulated, timed = ({cores: [] for cores in engines} for _ in range(2))
    for engine in engines.values():  # Memory is touched for the first time.
        Tracer().trace(load(engine, args.photo))
    for _ in range(args.rounds):
        for cores, engine in engines.items():
            simulated[cores].append(simulate(Tracer().trace(load(engine, args.photo)), cores))
            if args.check and cores in (1, os.cpu_count()):
                call, start = load(engine, args.photo), time.perf_counter()
                call()
                timed[cores].append(time.perf_counter() - start)

    def efficiency(times, cores):
        ratios = [one / many / cores for one, many in zip(times[1], times[cores], strict=True)]
        return f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"

    totals = {cores: [own.total() for own in rounds] for cores, rounds in simulated.items()}
    for cores, rounds in simulated.items():
        middle = sorted(rounds, key=Counter.total)[len(rounds) // 2]
        parts = ", ".join(f"{op} {seconds * 1e3:.1f}" for op, seconds in middle.most_common())
        print(f"{name} on {cores}, simulated: {efficiency(totals, cores)}")
        print(f"    {middle.total() * 1e3:.1f} ms: {parts}")
        if timed[cores]:
            print(f"{name} on {cores}, timed: {efficiency(timed, cores)}")
            print(f"    {statistics.median(timed[cores]) * 1e3:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = ["photo", "prefill", "decode"]
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--photo", help="without it, that load is left out")
    parser.add_argument("--loads", nargs="+", choices=names, default=names)
    parser.add_argument("--cores", nargs="+", type=int, default=[8, 16, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    counts = sorted({1, *args.cores, *[os.cpu_count()] * args.check})
    options = {"device": "cpu", "precision": args.precision, "speculate": False}
    with ExitStack() as stack:
        engines = {n: stack.enter_context(Engine(args.model, threads=n, **options)) for n in counts}
        for name in args.loads:
            if name != "photo" or args.photo:
                report(name, engines, args)
