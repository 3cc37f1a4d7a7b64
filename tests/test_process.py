"""The command line as a process: its streams and its signals."""

import io
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

FULL = Path("/dev/full")
NO_SPACE = "inlaid: stdout: cannot be written (No space left on device)\n"
needs_full = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")

# Adds a command that signals itself while it writes a file, and whose work checks for nothing.
WORKING = """
import os, signal, sqlite3, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import inlaid.cli.output
from inlaid.cli import app, main

signal.signal(signal.SIGINT, signal.default_int_handler)

def signal_soon():
    threading.Timer(0.05, os.kill, [os.getpid(), int(sys.argv[2])]).start()

def main_thread():
    signal_soon()
    time.sleep(600)

def other_thread():
    with ThreadPoolExecutor() as threads:
        threads.submit(main_thread).result()

def native_code():
    signal_soon()
    endless = "WITH RECURSIVE n(i) AS (VALUES(1) UNION ALL SELECT i FROM n) SELECT max(i) FROM n"
    sqlite3.connect("").execute(endless)

@app.command()
def work(number: int, kind: str):
    with inlaid.cli.output.replacing(Path("result")):
        globals()[kind]()

main()
"""
# As an extension does whose import is interrupted, it reports an error of its own.
INTERRUPTED_IMPORT = """
import runpy, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop()

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("initialization failed")

sys.meta_path.insert(0, Finder())
runpy.run_module("inlaid", run_name="__main__")
"""


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param("--help >/dev/full", NO_SPACE, marks=needs_full),
        pytest.param("--version >/dev/full", NO_SPACE, marks=needs_full),
        ("--version >&-", "inlaid: stdout: cannot be written (Bad file descriptor)\n"),
        ("frobnicate 2>&-", ""),
    ],
)
def test_a_stream_that_takes_nothing(arguments, message):
    command = ["sh", "-c", f'"$0" -m inlaid {arguments}', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (2, "", message)


def on_a_full_disk():
    return io.TextIOWrapper(FULL.open("wb", buffering=0), write_through=True)


@needs_full
@pytest.mark.parametrize(
    ("arguments", "model"),
    [
        (["ask", "Q", "--max-tokens=2"], "llama"),
        (["chat", "--max-tokens=2"], "llama"),
        (["embed", "photo.jpg"], "siglip"),
        (["info"], "llama"),
    ],
)
def test_stdout_on_a_full_disk_is_one_line(inlaid, request, arguments, model):
    folder = request.getfixturevalue(model).folder
    with on_a_full_disk() as full, redirect_stdout(full):
        status, _, err = inlaid(*arguments, stdin=b"One\nTwo\n", model=folder)
    assert (status, err.endswith(NO_SPACE), err.count("inlaid:")) == (2, True, 1)


@needs_full
def test_stderr_on_a_full_disk_costs_no_answer(inlaid):
    with on_a_full_disk() as full, redirect_stderr(full):
        status, out, _ = inlaid("chat", "--json", "--max-tokens=1", stdin=b"One\nTwo\n")
    assert (status, out.count("\n")) == (0, 2)


@pytest.mark.parametrize("module", ["typer", "inlaid.cli.transcribe", "numpy"])
def test_ctrl_c_during_an_import_is_quiet(module):
    result = python("-c", INTERRUPTED_IMPORT, "info", module)
    assert (result.returncode, result.stderr) == (130, "")


@pytest.mark.parametrize(
    ("work", "number", "status"),
    [
        ("main_thread", signal.SIGTERM, -signal.SIGTERM),
        ("other_thread", signal.SIGINT, 130),
        ("native_code", signal.SIGINT, 130),
    ],
)
def test_a_signal_ends_any_work_and_leaves_no_partial_file(tmp_path, work, number, status):
    (tmp_path / "result").write_text("old")
    result = python("-c", WORKING, "work", str(int(number)), work, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (status, "")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"result": "old"}
