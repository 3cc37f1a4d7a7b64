"""The sound that a speech model makes, and its encoding as a file or a stream."""

import io
import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import InputError

Format = Literal["wav", "pcm", "mp3", "flac", "opus"]


class _Coding(NamedTuple):
    container: str
    codec: Literal["pcm_s16le", "libmp3lame", "flac", "libopus"]
    media_type: str
    bit_rate: int = 0


FORMATS: dict[Format, _Coding] = {
    "wav": _Coding("wav", "pcm_s16le", "audio/wav"),
    "pcm": _Coding("s16le", "pcm_s16le", "audio/pcm"),
    "mp3": _Coding("mp3", "libmp3lame", "audio/mpeg", 96_000),
    "flac": _Coding("flac", "flac", "audio/flac"),
    "opus": _Coding("ogg", "libopus", "audio/ogg", 48_000),
}
# The same samples give the same bytes, and little of a piece waits for the next.
MUXING = {"fflags": "+bitexact", "flush_packets": "1", "page_duration": "100000"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Speech:
    """Mono `samples` from -1 to 1, and the speech `codes` that they were made from."""

    samples: NDArray[np.float32]
    sample_rate: int
    codes: list[int] = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sound in the format that the suffix names: wav, pcm, mp3, flac or opus."""
        data = encoded([self], format_of(path))
        try:
            Path(path).write_bytes(data)
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror or error})") from None


def format_of(path: str | os.PathLike[str]) -> Format:
    """The format that a path's suffix names, or WAV if the path has no suffix."""
    suffix = Path(path).suffix.lower().removeprefix(".") or "wav"
    for form in FORMATS:
        if form == suffix:
            return form
    raise InputError(f"{path}: cannot write this format; end the name in .{', .'.join(FORMATS)}")


def encoded(pieces: Iterable[Speech], form: Format) -> bytes:
    """Encode the pieces as a whole file, whose header states its length."""
    write(pieces, form, file := io.BytesIO())
    return file.getvalue()


def write(pieces: Iterable[Speech], form: Format, file: BinaryIO) -> None:
    """Encode the pieces into `file` as they come. If it can seek, its header gets the length."""
    journal = _SeekableJournal() if file.seekable() else _Journal()
    start, position = file.tell() if file.seekable() else 0, 0
    for _ in _writing(pieces, form, journal):
        for offset, data in journal.take():
            if offset != position:
                file.seek(start + offset)
            file.write(data)
            position = offset + len(data)
        file.flush()


def streamed(pieces: Iterable[Speech], form: Format) -> Generator[bytes]:
    """Yield each piece's bytes as it comes, and then the closing bytes. No length is stated."""
    journal = _Journal()
    for _ in _writing(pieces, form, journal):
        yield b"".join(data for _, data in journal.take())


class _Journal:
    """A file that records FFmpeg's writes. On a real file that fails, PyAV prints tracebacks."""

    def __init__(self) -> None:
        self._writes: list[tuple[int, bytes]] = []
        self._position = 0

    def write(self, data: bytes) -> int:
        self._writes.append((self._position, data))
        self._position += len(data)
        return len(data)

    def take(self) -> list[tuple[int, bytes]]:
        """The offset and bytes of each write since the last call."""
        writes, self._writes = self._writes, []
        return writes


class _SeekableJournal(_Journal):
    _size = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._size = max(self._size, self._position)
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def _writing(pieces: Iterable[Speech], form: Format, file: _Journal) -> Generator[None]:
    """Encode the pieces into `file`, yielding after each piece and once more at the end."""
    import av  # Here, so that a text model starts without FFmpeg.

    coding, stream, position = FORMATS[form], None, 0
    with av.open(file, "w", coding.container, container_options=MUXING) as container:
        for piece in pieces:
            if stream is None:
                stream = container.add_stream(coding.codec, piece.sample_rate, layout="mono")
                assert isinstance(stream, av.AudioStream)
                stream.bit_rate = coding.bit_rate
                container.start_encoding()
            if len(piece.samples):
                levels = np.rint(np.clip(piece.samples, -1, 1) * 32767).astype(np.int16)
                frame = av.AudioFrame.from_ndarray(levels[None], "s16", "mono")
                frame.sample_rate, frame.pts = piece.sample_rate, position
                position += len(levels)
                container.mux(stream.encode(frame))
            yield
        if stream is not None:
            container.mux(stream.encode(None))
    yield
