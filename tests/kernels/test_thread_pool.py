"""The thread pool, as a Python process meets it. `thread_pool.cpp` tests it for races."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from inlaid.ops import _native

ROWS = np.linspace(-4, 4, 300 * 500, dtype=np.float32).reshape(300, 500)


def activated(threads):
    """A program of several loops, each of which reads what the last one wrote."""
    program, x = _native.Program(_native.instruction_sets()[0], threads), ROWS.copy()
    for _ in range(3):
        out = np.full_like(x, np.nan)
        program.activate(x[::-1], _native.Activation.gelu, out)
        x = out
    program.run()
    return x


def run_until(stop):
    while not stop.is_set():
        activated(3)


def test_callers_with_any_thread_counts_run_at_once():
    expected = activated(1)
    with ThreadPoolExecutor(5) as callers:
        for result in callers.map(activated, [1, 2, 2, 3, 64] * 10):
            assert np.array_equal(result, expected)


def run_in_child(expected):
    threads = psutil.Process().num_threads()
    assert np.array_equal(activated(3), expected)
    assert psutil.Process().num_threads() == threads + 2  # The child has workers of its own.


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_runs_programs_though_forked_in_the_middle_of_one():
    expected, stop = activated(3), threading.Event()
    (busy := threading.Thread(target=run_until, args=[stop])).start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(
                target=run_in_child, args=[expected], daemon=True
            )
            child.start()
            child.join(60)
            assert child.exitcode == 0
    finally:
        stop.set()
        busy.join()


def test_idle_workers_use_no_cpu():
    def seconds_by_thread():
        return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}

    others = seconds_by_thread()
    activated(13)  # No other test uses this count, so its workers are new.
    time.sleep(0.2)
    before = seconds_by_thread()
    time.sleep(0.3)
    after, workers = seconds_by_thread(), before.keys() - others.keys()
    assert len(workers) == 12
    assert [after[worker] - before[worker] for worker in workers] == [0] * 12


def test_python_exits_cleanly_while_a_daemon_thread_runs_programs():
    script = f"""
import threading
from {__name__} import activated, run_until
threading.Thread(target=run_until, args=[threading.Event()], daemon=True).start()
for _ in range(10):
    activated(2)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
