"""Compiles a large or intricate grammar in a child process first.

llguidance cannot be interrupted, and takes the process down when it runs out of stack or memory.
A few kilobytes of schema can do that. What a child compiles within limits is safe to compile here.
"""

import hashlib
import os
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from tempfile import TemporaryFile

import psutil

from inlaid import cancellation
from inlaid.errors import InlaidError, InputError

MAX_SECONDS = 2.0  # Of processor time.
MAX_BYTES = 512 << 20
POLL_SECONDS = 0.005

# Its stack is half of what a thread has on Linux, which leaves the real compilation a margin.
_CHILD = """
import sys, threading
from llguidance import LLMatcher, LLTokenizer
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
threading.stack_size(4 << 20)
threading.Thread(target=LLMatcher, args=[LLTokenizer("byte"), sys.stdin.read()]).start()
"""

_children = threading.Semaphore(2)
_passed: deque[bytes] = deque(maxlen=1024)  # Digests of grammars.


def rehearse(grammar: str) -> None:
    """Raise `InputError` if compiling `grammar` crashes or costs too much.

    It is compiled for a vocabulary of bytes, so it must name no token.
    """
    digest = hashlib.sha256(grammar.encode()).digest()
    if digest in _passed:
        return
    while not _children.acquire(timeout=cancellation.POLL_SECONDS):
        cancellation.check()
    try:
        with TemporaryFile() as source:
            source.write(grammar.encode())
            source.seek(0)
            status = _run(source.fileno())
    finally:
        _children.release()
    if status == 1:  # Python's own failure, which says nothing of the grammar.
        raise InlaidError(f"cannot try the schema out: {sys.executable} cannot import llguidance")
    if status != 0:
        raise InputError(
            f"the schema is too deep or too intricate to compile in {MAX_SECONDS:g} s and "
            f"{MAX_BYTES >> 20} MiB; simplify it"
        )
    _passed.append(digest)


def _run(stdin: int) -> int | None:
    """The child's exit status; None if it passed a limit."""
    with psutil.Popen(
        [sys.executable, "-P", "-S", "-c", _CHILD],
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    ) as child:
        try:
            while (status := child.poll()) is None:
                cancellation.check()
                with suppress(psutil.Error):  # It has just ended.
                    if sum(child.cpu_times()[:2]) > MAX_SECONDS:
                        return None
                    if child.memory_info().rss > MAX_BYTES:
                        return None
                time.sleep(POLL_SECONDS)
            return status
        finally:
            with suppress(psutil.Error):
                child.kill()
