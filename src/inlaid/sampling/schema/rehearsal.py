"""Compiles a large or intricate grammar in a child process first.

llguidance cannot be interrupted, and takes the process down when it runs out of stack or memory.
A few kilobytes of schema can do that. What a child compiles within limits is safe to compile here.
"""

import hashlib
import sys
import threading
from collections import deque
from tempfile import TemporaryFile

from inlaid import cancellation, child_process
from inlaid.errors import InlaidError, InputError

MAX_SECONDS = 2.0  # Of processor time.
MAX_BYTES = 512 << 20

# The child's stack is half of a thread's (8 MiB on Linux, more on macOS, 2 MB on Windows), which
# leaves the real compilation a margin. Its own time limit ends a child whose parent was killed.
_CHILD = """
import faulthandler, sys, threading
from llguidance import LLMatcher, LLTokenizer
if sys.platform == "win32":
    faulthandler.dump_traceback_later(60, exit=True)
    threading.stack_size(960 << 10)
else:
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    threading.stack_size(4 << 20)
grammar = sys.stdin.buffer.read().decode()
threading.Thread(target=LLMatcher, args=[LLTokenizer("byte"), grammar]).start()
"""

_children = threading.Semaphore(2)
_passed: deque[bytes] = deque(maxlen=1024)  # Digests of grammars.


def rehearse(grammar: str) -> None:
    """Raises `InputError` if compiling `grammar` crashes or costs too much.

    The child compiles for a vocabulary of bytes, so the grammar must name no token.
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
            with child_process.running("-S", "-c", _CHILD, stdin=source) as child:
                status = child_process.wait(child, MAX_SECONDS, MAX_BYTES)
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
