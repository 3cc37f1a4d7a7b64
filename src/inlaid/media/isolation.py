"""Runs a decoder in a child process, which is killed if the call is cancelled.

This is for library calls that are long and cannot be interrupted. The child reads the input
through the parent, and sends back its results, warnings and errors as pickled messages. An image
is followed by its raw rows, so that neither process holds a second copy of the pixels.
"""

import io
import math
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from subprocess import PIPE, Popen, TimeoutExpired
from typing import IO, Any, NamedTuple, TypeVar, cast

import PIL.Image

from inlaid import cancellation, notices
from inlaid.errors import InlaidError, one_line
from inlaid.media.errors import as_input_errors, input_error
from inlaid.media.source import Content

T = TypeVar("T")

PROCESS_BYTES = 64 << 20  # A child's Python, numpy and decoding libraries.
_PIECE_BYTES = 1 << 20
# A program may have changed the constants of these modules, so the child is given their values.
_SETTINGS = ("PIL.Image", "PIL.ImageFile", "pillow_heif.options", "inlaid.media.limits")

is_child = False


class Bounds(NamedTuple):
    """What a child may take: processor time for each result, and memory."""

    seconds: float = math.inf
    nbytes: float = math.inf


UNBOUNDED = Bounds()


def run(
    decoder: Callable[..., Iterator[T]],
    content: Content,
    *arguments: Any,
    bounds: Bounds = UNBOUNDED,
) -> Generator[T]:
    """Yield what `decoder(content, *arguments)` yields in a child process.

    `decoder` is a module's function. Images that it yields are RGB or RGBA, and lose their `info`.
    """
    from inlaid import child_process  # It imports psutil, which ordinary files do not need.

    request = _settings(), decoder, content.name, content.size, arguments
    program = f"from {__name__} import serve; serve()"
    try:
        with child_process.running("-c", program, stdin=PIPE, stdout=PIPE) as child:
            yield from _Child(child, content, bounds).results(request)
    except OSError as error:
        raise InlaidError(f"{content.name}: cannot run its decoder ({one_line(error)})") from error


def _settings() -> dict[str, dict[str, object]]:
    return {
        module: {
            name: value
            for name, value in list(vars(sys.modules[module]).items())
            if name.isupper() and type(value) in (bool, int, float, type(None))
        }
        for module in _SETTINGS
        if module in sys.modules
    }


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _bands(image: PIL.Image.Image) -> Iterator[tuple[int, int]]:
    """The top row and the height of each piece in which an image is sent."""
    rows = max(1, _PIECE_BYTES // (4 * image.width))
    return ((top, min(rows, image.height - top)) for top in range(0, image.height, rows))


class _Child:
    """The parent's end of the exchange with a child."""

    def __init__(self, process: Popen[bytes], content: Content, bounds: Bounds) -> None:
        self._process, self._content, self._bounds = process, content, bounds
        self._input, self._output = cast(tuple[IO[bytes], ...], (process.stdin, process.stdout))

    def results(self, request: object) -> Iterator[Any]:
        try:
            self._call(partial(_send, self._input, request))
            while True:
                match self._call(self._receive):
                    case "result", result:
                        yield result
                    case "notice", line:
                        notices.warn(line)
                    case "warning", warning:
                        warnings.warn(warning, stacklevel=1)
                    case "error", error:
                        raise error
                    case _:
                        return
        finally:
            self._process.kill()
            with suppress(OSError):  # Closing flushes what the child did not live to read.
                self._input.close()

    def _call(self, exchange: Callable[[], T]) -> T:
        from inlaid.child_process import usage

        name, (most_seconds, most_bytes) = self._content.name, self._bounds
        begun, _ = usage(self._process)

        def check_bounds() -> None:
            seconds, nbytes = usage(self._process)
            if seconds - begun > most_seconds or nbytes > most_bytes:
                limit = (
                    f"{most_bytes / 2**30:g} GiB" if nbytes > most_bytes else f"{most_seconds:g} s"
                )
                cause = f"its decoder took more than the limit of {limit}"
                raise input_error(name, cause, "scale it down, or export it again")

        with as_input_errors(name):
            try:
                return cancellation.call_blocking(exchange, watch=check_bounds)
            except (EOFError, OSError, pickle.UnpicklingError):
                with suppress(TimeoutExpired):  # The child lives, so the input itself failed.
                    raise self._crash(self._process.wait(1)) from None
                raise

    def _crash(self, status: int) -> InlaidError:
        how = f"signal {-status}" if status < 0 else f"status {status}"
        cause = f"its decoder crashed ({how})"
        return input_error(self._content.name, cause, "scale it down, or export it again")

    def _receive(self) -> tuple[str, Any]:
        """Answer the child's reads until it has something else to say."""
        while True:
            kind, value = pickle.load(self._output)
            if kind != "read":
                return ("result", self._receive_image(*value)) if kind == "image" else (kind, value)
            _send(self._input, self._content.read_at(*value))

    def _receive_image(self, mode: str, size: tuple[int, int]) -> PIL.Image.Image:
        image = PIL.Image.new(mode, size, None)
        for top, rows in _bands(image):
            pixels = pickle.load(self._output)
            image.paste(PIL.Image.frombytes(mode, (image.width, rows), pixels), (0, top))
        return image


class _ParentFile(io.RawIOBase):
    """The input as the child sees it. Each read is a request to the parent."""

    def __init__(self, size: int, request: Callable[[int, int], bytes]) -> None:
        self._size, self._request, self._position = size, request, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._request(self._position, min(len(buffer), _PIECE_BYTES))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def serve() -> None:
    """The child's main function."""
    global is_child
    is_child = True
    # The pipes move off the standard streams, which libraries may use.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    replies: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                replies.put(pickle.load(incoming))
        finally:  # The parent has died.
            os._exit(1)

    def read(offset: int, count: int) -> bytes:
        _send(outgoing, ("read", (offset, count)))
        return replies.get()

    settings, decoder, name, size, arguments = pickle.load(incoming)
    threading.Thread(target=listen, daemon=True).start()
    for module, values in settings.items():
        vars(import_module(module)).update(values)
    warnings.showwarning = lambda warning, *_: _send(outgoing, ("warning", warning))
    content = Content(name, io.BufferedReader(_ParentFile(size, read), 1 << 16))
    for kind, value in _messages(decoder(content, *arguments)):
        if not isinstance(value, PIL.Image.Image):
            _send(outgoing, (kind, value))
            continue
        _send(outgoing, ("image", (value.mode, value.size)))
        for top, rows in _bands(value):
            _send(outgoing, value.crop((0, top, value.width, top + rows)).tobytes())
    os._exit(0)  # An orderly exit would wait for `listen` to let go of its pipe.


def _messages(results: Iterator[object]) -> Iterator[tuple[str, object]]:
    """Each result after the notices that led up to it, and lastly "end" or "error"."""
    kind = "result"
    while kind == "result":
        with notices.collected() as lines:
            try:
                value = next(results)
            except StopIteration:
                kind, value = "end", None
            except InlaidError as error:
                kind, value = "error", error
        yield from (("notice", line) for line in lines)
        yield kind, value
