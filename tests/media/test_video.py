import io
import struct
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inlaid.errors import InputError
from inlaid.media import Video, limits, open_video
from inlaid.media.video.ffmpeg_clip import FFmpegClip
from tests.media.makers import make_audio, make_image, make_video, noise, tone, video_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # whole files must not warn

SCENE = noise(4, 16).repeat(8, 0).repeat(8, 1)
FRAMES = [np.roll(SCENE, 2 * n, axis=1)[:, :48] for n in range(40)]  # 32 x 48, panning
B_FRAMES = {"g": 10, "bf": 2, "b_strategy": 0}
GIF = make_image(FRAMES[0], "GIF", save_all=True, append_images=[PIL.Image.fromarray(FRAMES[1])])
INDEX_FIRST = {"movflags": "faststart"}


def read(source, indices=None, **options):
    with open_video(Video(source, **options)) as clip:
        return clip, list(clip.frames(range(len(clip.times)) if indices is None else indices))


def reference(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def spoil(data, numbers):
    """Overwrite those packets of an MP4."""
    spoiled = bytearray(data)
    with av.open(io.BytesIO(data)) as container:
        for number, packet in enumerate(container.demux(video=0)):
            if number in numbers:
                spoiled[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    return spoiled


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", B_FRAMES),
        ("mp4", "libx264", {**B_FRAMES, "x264-params": "open-gop=1"}),
        ("matroska", "libx264", B_FRAMES),
        ("mpegts", "libx264", B_FRAMES),
        ("flv", "libx264", B_FRAMES),
        ("avi", "libx264", B_FRAMES),
        ("h264", "libx264", B_FRAMES),
        ("avi", "mpeg4", B_FRAMES),
        ("mpeg", "mpeg2video", B_FRAMES),
        ("asf", "wmv2", {"g": 10}),
        ("webm", "libvpx-vp9", {"g": 10}),
    ],
)
def test_any_choice_of_frames_equals_decoding_them_all(format, codec, options):
    data = video_bytes(FRAMES, 25, format=format, codec=codec, **options)
    expected = reference(data)
    for indices in (range(40), [39], [0, 0, 9, 10, 28, 29, 29], [19, 31], []):
        clip, frames = read(data, indices)
        assert_allclose(clip.times, np.arange(40) / 25)
        assert (clip.duration, clip.rate) == pytest.approx((1.6, 25))
        for index, frame in zip(indices, frames, strict=True):
            assert frame.time == clip.times[index]
            assert_array_equal(frame.image, expected[index])


def test_frames_are_decoded_lazily_and_gaps_not_at_all(monkeypatch):
    decoded, decode = [], FFmpegClip._decode

    def spy(*args):
        for index, frame in decode(*args):
            decoded.append(index)
            yield index, frame

    monkeypatch.setattr(FFmpegClip, "_decode", spy)
    with open_video(Video(video_bytes(FRAMES * 10, 25, g=10, sc_threshold=0))) as clip:
        frames = clip.frames([1, 392])
        next(frames)
        assert decoded == [0, 1]
        next(frames)
        assert decoded == [0, 1, 390, 391, 392]


def test_variable_frame_rate_and_a_late_start():
    clip, _ = read(video_bytes(FRAMES[:4], 10, format="matroska", stamps=[50, 51, 70, 75]))
    assert_allclose(clip.times, [0, 0.1, 2, 2.5])


def test_joined_recordings_play_one_after_the_other():
    parts = [video_bytes(part, 25, format="mpegts") for part in (FRAMES[:20], FRAMES[20:])]
    clip, frames = read(b"".join(parts))
    assert_allclose(clip.times, np.arange(40) / 25)
    assert_array_equal([f.image for f in frames], reference(parts[0]) + reference(parts[1]))


def test_frames_that_an_edit_list_hides_are_not_counted():
    data = video_bytes(FRAMES, 25, stamps=range(-5, 35), **B_FRAMES)
    _, frames = read(data)
    assert len(frames) == 35
    assert_array_equal([frame.image for frame in frames], reference(data))


@pytest.mark.parametrize("claimed", [0, 1000])
def test_the_headers_frame_count_is_ignored(claimed):
    data = bytearray(video_bytes(FRAMES, 25, format="avi", codec="mpeg4"))
    struct.pack_into("<I", data, data.index(b"avih") + 24, claimed)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claimed)
    assert len(read(data, [0])[0].times) == 40


@pytest.mark.parametrize(
    ("spoiled", "wanted", "given"),
    [
        ({5}, [4, 5, 6], [4, 6, 6]),
        ({0}, [0, 20], [1, 20]),
        ({39}, [0, 39], [0, 38]),
        ({38}, [37, 38, 39], [37, 39, 39]),
        (range(12, 40), [39], [11]),
        (range(1, 40), [20, 39], [0, 0]),
    ],
)
def test_a_good_frame_stands_in_with_its_own_time(spoiled, wanted, given):
    data = video_bytes(FRAMES, 25, g=1)
    with pytest.warns(UserWarning, match="frames are replaced"):
        _, frames = read(spoil(data, spoiled), wanted)
    assert [frame.time for frame in frames] == pytest.approx([index / 25 for index in given])
    assert_array_equal([frame.image for frame in frames], np.array(reference(data))[given])


def test_no_good_frame_is_an_error():
    with pytest.raises(InputError, match="no frame decodes"):
        read(spoil(video_bytes(FRAMES, 25, g=10), range(40)), [20])


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_truncated_files_are_refused(format):
    data = video_bytes(FRAMES, 25, format=format, g=1)
    with pytest.raises(InputError, match="truncated"):
        read(data[: len(data) // 2])


def test_a_file_that_lost_only_its_last_moment_is_used(tmp_path):
    make_video(tmp_path / "a.mp4", FRAMES, 25, g=1, container_options=INDEX_FIRST)
    with pytest.warns(UserWarning, match="is truncated|is damaged"):
        clip, frames = read((tmp_path / "a.mp4").read_bytes()[:-20])
    assert len(frames) == len(clip.times) >= 39


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_rotation_and_mirroring(quarters, mirrored):
    def tag(track):  # counterclockwise, then flipped
        track.set_display_rotation(90 * quarters, hflip=mirrored)

    data = video_bytes(FRAMES[:2], 25, configure=tag)
    expected = np.rot90(reference(data)[1], quarters)
    assert_array_equal(read(data, [1])[1][0].image, np.fliplr(expected) if mirrored else expected)


def test_pixels_are_made_square_before_turning():
    def tag(track):
        track.codec_context.sample_aspect_ratio = Fraction(4, 3)
        track.set_display_rotation(90)

    assert read(video_bytes(FRAMES[:1], 25, configure=tag))[1][0].image.size == (32, 64)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "kr", "kb"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
def test_colour_range_and_matrix(matrix, kr, kb, full_range):
    red, green, blue = colour = np.array([200, 40, 90])
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.array([(blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)])
    if not full_range:
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    planes = np.empty((3, 16, 16), np.uint8)
    planes[:] = np.round([luma, *(128 + chroma)])[:, None, None]
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        track = container.add_stream("libx264", 1, {"qp": "0"}, width=16, height=16)
        track.pix_fmt, track.colorspace, track.color_range = "yuv444p", matrix, 1 + full_range
        container.mux(track.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")) + track.encode())
    assert_allclose(read(buffer)[1][0].image.getpixel((8, 8)), colour, atol=2)


def test_alpha_is_blended_onto_white():
    clear = np.zeros((16, 16, 4), np.uint8)
    data = video_bytes(
        [clear], 1, format="mov", codec="png", configure=lambda t: setattr(t, "pix_fmt", "rgba")
    )
    assert_array_equal(read(data)[1][0].image, 255)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_animations_keep_their_timing(format):
    first, *rest = images = [PIL.Image.new("RGB", (8, 8), c) for c in ("red", "lime", "blue")]
    options = {"save_all": True, "append_images": rest, "duration": [50, 300, 0], "lossless": True}
    clip, frames = read(make_image(first, format, **options), [0, 2, 2])
    assert_allclose([*clip.times, clip.duration], [0, 0.05, 0.35, 0.45])
    assert_array_equal([frame.image for frame in frames], [images[0], images[2], images[2]])


def test_a_still_is_one_frame():
    for source in (make_image(FRAMES[0], "BMP"), PIL.Image.fromarray(FRAMES[0])):
        clip, frames = read(source)
        assert clip.times.tolist() == [0]
        assert_array_equal(frames[0].image, FRAMES[0])


@pytest.mark.parametrize(("fps", "spacing"), [(None, 1), (4, 0.25)])
def test_a_callers_own_frames(fps, spacing):
    stack = np.stack(FRAMES[:3])
    for source in (stack, stack.transpose(0, 3, 1, 2), [*map(PIL.Image.fromarray, stack)]):
        clip, frames = read(source, fps=fps)
        assert [*clip.times, clip.duration] == [n * spacing for n in range(4)]
        assert_array_equal([frame.image for frame in frames], stack)


@pytest.mark.parametrize("indices", [[2, 1], [-1], [3]])
def test_indices_must_ascend_within_the_clip(indices):
    with pytest.raises(ValueError, match="must ascend"):
        read(FRAMES[:3], indices)


def test_the_callers_own_errors_pass_through():
    def fail_midway():
        with open_video(Video(video_bytes(FRAMES, 25))) as clip:
            for _ in clip.frames([0, 1]):
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fail_midway()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "is empty"),
        (FRAMES[0], "not shaped like a video"),
        (PIL.Image.open(io.BytesIO(GIF)), "is an open animation"),
        ([np.full((8, 8), np.nan)], "video frame 0 .* NaN"),
        (make_audio(tone(440, 1, 8000), 8000, "flac", "flac", cover=FRAMES[0]), "no picture track"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_video_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        read(source)


@pytest.mark.parametrize(
    ("limit", "value"), [("FRAME_PIXELS", 1000), ("VIDEO_FRAMES", 39), ("DURATION_SECONDS", 1)]
)
@pytest.mark.parametrize("format", ["mp4", "h264", "GIF"])
def test_limits_are_checked_on_opening(format, limit, value, monkeypatch):
    first, *rest = map(PIL.Image.fromarray, FRAMES)
    if format == "GIF":
        data = make_image(first, format, save_all=True, append_images=rest)
    else:
        data = video_bytes(FRAMES, 25, format=format)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match="the limit of"):
        read(data, [])
