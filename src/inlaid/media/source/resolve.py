"""Opens a path, a URL, bytes or a file object as a Content."""

import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import PIL.Image
from numpy.typing import ArrayLike

from inlaid import cancellation
from inlaid.media.errors import input_error, reason, shorten
from inlaid.media.source.content import CHUNK_BYTES, Content
from inlaid.media.source.data_url import decode_data_url
from inlaid.media.source.deferred import Deferred
from inlaid.media.source.locks import lock_for

Encoded: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Content
Source: TypeAlias = Encoded | PIL.Image.Image | ArrayLike | Deferred

_URL = re.compile(r"\s*(?:(data):|([a-z][a-z0-9+.-]+)://|(file):/)", re.IGNORECASE)
_BYTES = (bytes, bytearray, memoryview)


def is_encoded(source: object) -> bool:
    """Whether a source stands for the bytes of a file, as opposed to pixels or samples."""
    return isinstance(source, (str, os.PathLike, Content, *_BYTES)) or hasattr(source, "read")


def name_of(source: Any, noun: str) -> str:
    """A source's name in messages. It is short, has no password, and takes no reading to find."""
    if isinstance(source, Content | Deferred):
        return source.name
    if scheme := _scheme(source):
        if scheme == "data":
            return f"{noun} (data URL of {len(source):,} characters)"
        return shorten(re.sub(r"(?<=://)[^/]*@|[?#].*", "", source.strip(), flags=re.DOTALL))
    if isinstance(source, str | os.PathLike):
        return shorten(os.fsdecode(source), 200) or f"{noun} (empty path)"
    if isinstance(source, _BYTES):
        return f"{noun} ({memoryview(source).nbytes:,} bytes)"
    if isinstance(source, PIL.Image.Image):
        return f"{noun} (Pillow {source.mode}, {source.width} x {source.height})"
    if hasattr(source, "shape"):
        return f"{noun} (array of shape {tuple(source.shape)})"
    if hasattr(source, "read") and isinstance(path := getattr(source, "name", None), str):
        return shorten(path, 200)
    return f"{noun} ({type(source).__name__})"


@contextmanager
def opened(source: object, noun: str) -> Iterator[Content]:
    """Open an encoded source for the block. A source that is already a Content is left open."""
    if isinstance(source, Content):
        yield source
        return
    content = fetch(source, noun)
    try:
        yield content
    finally:
        content.close()


def fetch(source: Any, noun: str) -> Content:
    """Open or download an encoded source. `noun` is what messages call it if it has no name."""
    name = name_of(source, noun)
    try:
        if scheme := _scheme(source):
            return _from_url(source.strip(), scheme, name)
        if isinstance(source, str | os.PathLike):
            return _from_path(Path(os.fsdecode(source)), name)
        if isinstance(source, _BYTES):
            return Content(name, io.BytesIO(bytes(source)))
        return _from_file_object(source, name)
    except FileNotFoundError as error:
        raise input_error(name, "no such file", "check the path") from error
    except (OSError, ValueError) as error:
        remedy = "pass a readable file, a URL, a data URL or bytes"
        raise input_error(name, f"cannot be read ({reason(error)})", remedy) from error


def _scheme(source: object) -> str | None:
    match = _URL.match(source) if isinstance(source, str) else None
    return "".join(match.groups("")).lower() if match else None


def _from_url(url: str, scheme: str, name: str) -> Content:
    if scheme == "data":
        return Content(name, io.BytesIO(decode_data_url(url, name)))
    if scheme in ("http", "https"):
        from inlaid.media.source.download import download

        return download(url, name)
    if scheme == "file":
        from urllib.parse import urlsplit
        from urllib.request import url2pathname

        parts = urlsplit(url)
        if parts.netloc not in ("", "localhost"):
            raise input_error(name, "names another machine", "write it as file:///absolute/path")
        return _from_path(Path(url2pathname(parts.path)), name)
    raise input_error(name, f"{shorten(scheme, 20)} URLs are not read", "use http(s), file or data")


def _from_path(path: Path, name: str) -> Content:
    mode = path.stat().st_mode
    if stat.S_ISREG(mode):
        return Content(name, path.open("rb"))
    if not stat.S_ISFIFO(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a device"
        raise input_error(name, f"is {kind}", "pass a file or a pipe")
    return cancellation.call_blocking(lambda: _from_pipe(path, name))


def _from_pipe(path: Path, name: str) -> Content:
    with path.open("rb") as pipe:
        return Content.spool(name, _chunks(pipe, name))


def _from_file_object(file: IO[bytes], name: str) -> Content:
    """Copy a caller's file. A seekable file is copied from its start, and keeps its position."""
    with lock_for(file):
        if not (hasattr(file, "seekable") and file.seekable()):
            return Content.spool(name, _chunks(file, name))
        position = file.tell()
        try:
            file.seek(0)
            return Content.spool(name, _chunks(file, name))
        finally:
            file.seek(position)


def _chunks(file: IO[bytes], name: str) -> Iterator[bytes]:
    if isinstance(file, io.TextIOBase):
        raise input_error(name, "is open as text", "open it with mode 'rb'")
    while chunk := file.read(CHUNK_BYTES):
        yield chunk
