"""Decoding pictures and video claims its memory, keeps to the limits, and stops when cancelled."""

import io
import threading
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_array_equal

from inlaid import cancellation
from inlaid.errors import InputError
from inlaid.media import Video, budget, limits, open_video, spreading
from inlaid.media.source import Reader
from inlaid.models import pixels as model_pixels
from inlaid.models.inkling.patches import Patching
from tests.media.makers import make_image, noise, video_bytes
from tests.media.test_image import pixels
from tests.media.test_video import FRAMES, read

SMALL, LARGE = FRAMES[:4], [frame.repeat(4, 0).repeat(4, 1) for frame in FRAMES[:4]]
LAYOUTS = {"mjpeg": "yuvj420p", "png": "rgb24", "prores": "yuv422p10le"}


def encoded(frames, format, codec, **options):
    def configure(track):
        track.pix_fmt = LAYOUTS.get(codec, "yuv420p")

    return video_bytes(frames, 25, format=format, codec=codec, configure=configure, **options)


def animation(format):
    first, *rest = map(PIL.Image.fromarray, FRAMES)
    return make_image(first, format, save_all=True, append_images=rest)


def joined(parts, format, codec):
    """One track whose header is the first part's."""
    buffer, number = io.BytesIO(), 0
    with av.open(buffer, "w", format) as output:
        for part in parts:
            with av.open(io.BytesIO(encoded(part, format, codec))) as source:
                if not number:
                    track = output.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.stream, packet.time_base = track, Fraction(1, 25)
                        packet.pts = packet.dts = number
                        packet.duration, number = 1, number + 1
                        output.mux(packet)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("webm", "libvpx-vp9"),
        ("avi", "mpeg4"),
        ("avi", "mjpeg"),
        ("avi", "rawvideo"),
        ("mov", "png"),
        ("matroska", "ffv1"),
        ("asf", "wmv2"),
        ("m4v", "mpeg4"),
    ],
)
def test_a_video_over_the_limit_is_called_that(format, codec, monkeypatch):
    data = encoded(LARGE, format, codec)
    monkeypatch.setattr(limits, "FRAME_PIXELS", 10_000)
    with pytest.raises(InputError, match=r"over the limit of 10,000.*scale it down"):
        read(data)


@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize(
    ("format", "codec"),
    [("h264", "libx264"), ("mpegts", "mpeg2video"), ("webm", "libvpx-vp9"), ("avi", "mjpeg")],
)
def test_a_stream_that_outgrows_its_header(format, codec, returns, monkeypatch):
    parts = [FRAMES * 4, LARGE, SMALL][: 2 + returns]
    if format in ("h264", "mpegts"):
        data = b"".join(encoded(part, format, codec) for part in parts)
    else:
        data = joined(parts, format, codec)
    monkeypatch.setattr(limits, "FRAME_PIXELS", 10_000)
    for index in (160, 162):
        with pytest.raises(InputError, match="over the limit of 10,000"):
            read(data, [0, index])


def test_stretched_pixels_count_against_the_limit(monkeypatch):
    def stretch(track):
        track.codec_context.sample_aspect_ratio = Fraction(4)

    monkeypatch.setattr(limits, "FRAME_PIXELS", 5000)
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 5000)
    with pytest.raises(InputError, match="192 x 32 pixels is over the limit"):
        read(video_bytes(SMALL, 25, configure=stretch))
    with pytest.raises(InputError, match="192 x 32 pixels is over the limit"):
        pixels(make_image(FRAMES[0], "TIFF", dpi=(50, 200)))


@pytest.fixture
def claims(monkeypatch):
    made = []
    monkeypatch.setattr(budget, "claim", lambda n, is_video=False: made.append((n, is_video)))
    return made


def test_a_picture_claims_its_memory_by_every_route(claims):
    for source in (LARGE[0], PIL.Image.fromarray(LARGE[0]), make_image(LARGE[0], "PNG")):
        claims.clear()
        pixels(source)
        ((nbytes, is_video),) = claims
        assert nbytes > 2 * LARGE[0].nbytes
        assert not is_video


def test_a_video_claims_its_memory_for_long(claims):
    for source in (FRAMES, video_bytes(FRAMES, 25), animation("GIF")):
        claims.clear()
        read(source, [1])
        assert claims[0][1]
        assert max(claims)[0] > 2 * FRAMES[0].nbytes


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "mp4", "arrays"])
def test_a_cancelled_clip_stops_on_its_way_to_a_far_frame(kind, monkeypatch):
    source = (
        animation(kind) if kind.isupper() else video_bytes(FRAMES, 25) if kind == "mp4" else FRAMES
    )
    left, steps, check = threading.Event(), [], cancellation.check

    def leave_at_the_fifth_check():
        steps.append(None)
        if len(steps) == 5:
            left.set()
        check()

    with open_video(Video(source)) as clip, cancellation.stopped_by(left):
        monkeypatch.setattr(cancellation, "check", leave_at_the_fifth_check)
        with pytest.raises(cancellation.Cancelled):
            list(clip.frames(range(40) if kind == "arrays" else [39]))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("format", ["GIF", "PNG"])
def test_cancelling_an_animation_is_not_taken_for_damage(format, monkeypatch):
    data, left, read_bytes = animation(format), threading.Event(), Reader.read

    def leave_halfway(reader, size=-1):
        if len(data) // 2 < reader.tell() < len(data):
            left.set()
        return read_bytes(reader, size)

    monkeypatch.setattr(Reader, "read", leave_halfway)
    with cancellation.stopped_by(left), pytest.raises(cancellation.Cancelled):
        read(data, [])


@pytest.mark.parametrize(("shape", "size"), [((90, 120), (40, 30)), ((3000, 20), (8, 100))])
def test_resizing_in_bands_gives_pillows_pixels(shape, size, monkeypatch):
    monkeypatch.setattr(model_pixels, "_BAND_PIXELS", 5000)
    picture, lanczos = PIL.Image.fromarray(noise(*shape)), PIL.Image.Resampling.LANCZOS
    assert_array_equal(model_pixels.resized(picture, size, lanczos), picture.resize(size, lanczos))


@pytest.mark.parametrize("resample", PIL.Image.Resampling)
def test_resizing_on_several_threads_gives_pillows_pixels(resample, monkeypatch):
    monkeypatch.setattr(model_pixels, "_LEAST_BAND_PIXELS", 50)
    sides = np.random.default_rng(0).choice([1, 2, 7, 40, 41, 93, 260], (60, 4)).tolist()
    for height, width, *size in sides:
        picture = PIL.Image.fromarray(noise(height, width))
        with spreading.over(5):
            ours = model_pixels.resized(picture, tuple(size), resample)
        assert_array_equal(ours, picture.resize(size, resample))


def test_spread_work_stops_when_cancelled():
    left, done = threading.Event(), []

    def leave(part):
        done.append(part)
        left.set()

    with spreading.over(2), cancellation.stopped_by(left), pytest.raises(cancellation.Cancelled):
        spreading.for_each(leave, range(50))
    assert len(done) <= 2


@pytest.mark.parametrize("width", [390, 400, 410])
def test_inkling_cuts_a_long_row_of_patches_into_pieces(width):
    picture = PIL.Image.fromarray(noise(50, width))
    (whole,), pieces = Patching().bands(picture, 100), list(Patching().bands(picture, 5))
    assert max(map(len, pieces)) == 5
    assert_array_equal(np.concatenate(pieces), whole)
