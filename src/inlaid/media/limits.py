"""Limits on what an input may cost. They lie above ordinary files; docs/media.md lists them."""

from inlaid.media.errors import input_error

IMAGE_PIXELS = 300_000_000
FRAME_PIXELS = 100_000_000
SIDE_PIXELS = 1_000_000  # resizing costs memory by the side, however few the pixels
VIDEO_FRAMES = 6_000_000
DOCUMENT_PAGES = 10_000
PAGE_SECONDS = 60.0  # of processor time, to open a PDF or to render one page of it
PAGE_BYTES = 4 << 30
TEXT_BYTES = 32 << 20
DURATION_SECONDS = 12 * 3600
SAMPLE_RATE = 1_536_000
DECODE_SECONDS = 600.0
STREAM_BYTES = 4 << 30  # of what must be copied before it is read: downloads, pipes, file objects
DOWNLOAD_SECONDS = 600.0
SILENT_SERVER_SECONDS = 30.0
REDIRECTS = 10


def check_pixels(name: str, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        cause = f"{width:,} x {height:,} pixels is over the limit of {limit:,}"
        raise input_error(name, cause, "scale it down")
    if max(width, height) > SIDE_PIXELS:
        cause = f"{width:,} x {height:,} pixels is over the limit of {SIDE_PIXELS:,} a side"
        raise input_error(name, cause, "scale it down or cut it up")


def check_pages(name: str, count: int) -> None:
    if count > DOCUMENT_PAGES:
        raise input_error(name, f"has more pages than the limit of {DOCUMENT_PAGES:,}", "split it")


def check_duration(name: str, seconds: float) -> None:
    if seconds > DURATION_SECONDS:
        cause = f"runs longer than the limit of {DURATION_SECONDS / 3600:g} hours"
        raise input_error(name, cause, "split it")


def check_frames(name: str, count: int) -> None:
    if count > VIDEO_FRAMES:
        raise input_error(name, f"has more frames than the limit of {VIDEO_FRAMES:,}", "split it")


def check_sample_rate(name: str, rate: int) -> None:
    if not 1 <= rate <= SAMPLE_RATE:
        cause = f"a sample rate of {rate:,} Hz is outside the limits of 1 and {SAMPLE_RATE:,}"
        raise input_error(name, cause, "resample it")


def check_stream_size(name: str, size: int) -> None:
    if size > STREAM_BYTES:
        cause = f"is larger than the limit of {STREAM_BYTES:,} bytes"
        raise input_error(name, cause, "save it as a file and pass the path")
