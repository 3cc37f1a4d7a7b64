"""Loads an `Audio` item as mono samples."""

from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from inlaid import progress
from inlaid.media import limits
from inlaid.media.arrays import samples_from_array
from inlaid.media.errors import input_error
from inlaid.media.items import Audio
from inlaid.media.source import Reader, is_encoded, name_of, opened

Piece = tuple[NDArray[np.float32], int, int]  # With how much of the source is read, of how much.


def load_audio(item: Audio, sample_rate: int) -> NDArray[np.float32]:
    """Decode the whole recording to mono samples within ±1, at `sample_rate`."""
    whole = bytearray()  # grows in place, where joining a list would hold everything twice
    for piece in stream_audio(item, sample_rate):
        whole += piece.data
    return np.frombuffer(whole, np.float32)


def stream_audio(
    item: Audio, sample_rate: int, report: progress.Callback = progress.ignore
) -> Generator[NDArray[np.float32]]:
    """Yield the samples of `load_audio` in pieces of about a second, in bounded memory."""
    name = name_of(item.source, item.modality)
    limits.check_sample_rate(name, sample_rate)
    pieces = _from_file if is_encoded(item.source) else _from_array
    is_empty = True
    for piece, done, total in pieces(item, sample_rate, name):
        report("Listening", min(done, total), total)
        is_empty = False
        yield piece
    if is_empty:
        raise input_error(name, "is too short to resample", "pass a longer recording")


def _from_file(item: Audio, sample_rate: int, name: str) -> Iterator[Piece]:
    from inlaid.media.audio.decoder import decode_sound
    from inlaid.media.audio.resample import to_mono

    with opened(item.source, item.modality) as content:
        reader = Reader(content)
        with closing(decode_sound(reader, item.track)) as blocks, reader.decoding():
            for piece in to_mono(blocks, sample_rate, name):
                with reader.paused():
                    yield piece, reader.tell(), content.size


def _from_array(item: Audio, sample_rate: int, name: str) -> Iterator[Piece]:
    from inlaid.media.audio.resample import to_mono

    assert item.sample_rate is not None  # Audio demands one with an array
    rate = int(item.sample_rate)
    samples = samples_from_array(item.source, name)
    length = samples.shape[1]
    limits.check_duration(name, length / rate)
    blocks = ((rate, samples[:, start : start + rate]) for start in range(0, length, rate))
    for number, piece in enumerate(to_mono(blocks, sample_rate, name), 1):
        yield piece, number * rate, length
