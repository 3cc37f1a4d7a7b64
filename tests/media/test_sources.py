"""What holds for all three kinds of media: routes, options, errors and confinement."""

import base64
import dataclasses
import io
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from inlaid import cancellation
from inlaid.errors import InputError
from inlaid.media import (
    Audio,
    Image,
    Video,
    from_file,
    limits,
    load_audio,
    load_image,
    open_video,
    stream_audio,
)
from inlaid.media.source import content
from tests.media.makers import (
    make_audio,
    make_image,
    make_tagged,
    make_wav,
    noise,
    tone,
    video_bytes,
)

FRAMES = [noise(16, 24, seed=seed) for seed in range(3)]
TONE = tone(440, 0.5, 8000)
FILES = {
    Image: make_tagged(FRAMES[0], 6),
    Audio: make_wav(TONE, 8000),
    Video: video_bytes(FRAMES, 5, sound=TONE),
}
GIF = make_image(FRAMES[0], "GIF", save_all=True, append_images=[PIL.Image.fromarray(FRAMES[1])])
every_kind = pytest.mark.parametrize("kind", FILES)


def load(item):
    if isinstance(item, Image):
        return np.asarray(load_image(item))
    if isinstance(item, Audio):
        return load_audio(item, 8000)
    with open_video(item) as clip:
        return [np.asarray(frame.image) for frame in clip.frames(range(len(clip.times)))]


def pipe_of(data, path):
    if not hasattr(os, "mkfifo"):  # Windows
        path.write_bytes(data)
        return path
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=(data,), daemon=True).start()
    return path


@every_kind
def test_every_route_gives_the_same(kind, tmp_path, server):
    data = server.routes["/a"] = FILES[kind]
    path = tmp_path / ("a b é 100%.xyz" if os.name == "nt" else "a b: é 100%.xyz")
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    for source in (
        path,
        str(path),
        path.as_uri(),
        f"{server.url}/a",
        pipe_of(data, tmp_path / "pipe"),
        bytearray(data),
        memoryview(data),
        io.BytesIO(data),
        SimpleNamespace(read=io.BytesIO(data).read),
        f"data:image/wrong;base64,{text}",
        f" DATA:;charset=utf-8;BASE64,{quote(text, safe='')}\n",
        f"data:video/webm;codecs=vp8,opus;base64,{base64.encodebytes(data).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        f"data:,{quote(data)}",
    ):
        assert_array_equal(load(kind(source)), load(kind(data)))


@every_kind
def test_threads_can_share_a_file_object(kind):
    file = io.BytesIO(FILES[kind])
    file.seek(5)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(load, [kind(file)] * 8):
            assert_array_equal(result, load(kind(FILES[kind])))
    assert file.tell() == 5


def test_a_path_is_read_when_it_is_used(tmp_path):
    item = Image(tmp_path / "a.png")
    for frame in FRAMES:
        item.source.write_bytes(make_image(frame, "PNG"))
        assert_array_equal(load(item), frame)


@pytest.mark.parametrize(
    ("kind", "data"),
    [*FILES.items(), (Image, GIF)]
    + [
        (Audio, make_audio(TONE, 8000, format, codec, cover=FRAMES[0]))
        for format, codec in [("mp3", "libmp3lame"), ("mp4", "aac")]
    ],
    ids=["JPEG", "WAV", "MP4", "GIF", "MP3 with cover", "M4A with cover"],
)
def test_from_file_picks_by_content_and_reads_once(kind, data, tmp_path, server):
    server.routes["/a"] = data
    (tmp_path / "a.txt").write_bytes(data)
    for source in (tmp_path / "a.txt", pipe_of(data, tmp_path / "pipe"), f"{server.url}/a"):
        item = dataclasses.replace(from_file(source))
        assert type(item) is kind
        for _ in range(2):
            assert_array_equal(load(item), load(kind(data)))
    assert len(server.requests) == 1


@pytest.mark.parametrize("make", [Image, Audio, Video, from_file])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "no such file"),
        (b"", "is empty"),
        (b"%PDF-1.7\n\xe2\xe3", "is a PDF"),
        ("Dear café,\nhello.\n".encode(), "is a text file"),
        (b"BMW sales rose again this year, the company said.\n", "is a text file"),
        (b"1\n00:00:01,000 --> 00:00:02,000\nHello\n", "is a text file"),
        (b"<!DOCTYPE html><title>Sign in</title>", "is a web page"),
        (b'<?xml version="1.0"?>\n<svg width="1" height="1"></svg>', "is an SVG"),
        (b"\x01\x02\x03" * 100, "supported format"),
    ],
)
def test_a_wrong_file_gets_one_clear_line(make, data, cause, tmp_path):
    path = tmp_path / "new\nline\x1b.jpg"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(InputError, match=rf"new\\nline\\x1b\.jpg: .*{cause}.*; \w+"):
        load(make(path))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (Image(FILES[Audio]), r"^image \(8,044 bytes\): is audio or video"),
        (Audio(FILES[Image]), "is an image, not audio"),
        (Video(FILES[Audio]), "no picture track"),
        (Image("."), "is a folder"),
        (Image(os.devnull), "is a device"),
        (Image("a\0b"), "cannot be read"),
        (Image("A" * 100_000), r"^A{100}\.\.\.A{100}: cannot be read"),
        (Image(io.StringIO("text")), "mode 'rb'"),
        (Image("s3://bucket/key"), "s3 URLs are not read"),
        (Image("file://relative/a.png"), "another machine"),
        (Image("data:image/png"), "no comma"),
        (Image("data:image/png;base64,a$b"), r"^image \(data URL of 25 characters\): .* base64"),
        (Video([np.zeros((4, 4), np.uint8)], fps=1e-30), "longer than the limit"),
    ],
)
def test_other_mistakes(item, message):
    with pytest.raises(InputError, match=message):
        load(item)


@pytest.mark.parametrize(
    ("kind", "source", "options", "message"),
    [
        (Image, None, {}, "not a source of media"),
        (Image, "a", {"detail": "max"}, "detail cannot be 'max'"),
        (Image, "a", {"max_pixels": 0}, "max_pixels cannot be 0"),
        (Image, "a", {"max_pixels": True}, "max_pixels cannot be True"),
        (Audio, TONE, {}, "pass sample_rate"),
        (Audio, TONE, {"sample_rate": 10**9}, "sample rate"),
        (Video, "a", {"fps": float("nan")}, "fps cannot be nan"),
        (Video, "a", {"fps": "2"}, "fps cannot be '2'"),
        (Video, "a", {"max_frames": 10**400}, "max_frames cannot be 1000"),
        (Video, "a", {"max_frames": 1.5}, "max_frames cannot be 1.5"),
    ],
)
def test_options_are_checked_at_construction(kind, source, options, message):
    with pytest.raises(InputError, match=message):
        kind(source, **options)


def test_repr_is_short():
    assert repr(Video(bytes(5000), fps=0.5)) == "Video('video (5,000 bytes)', fps=0.5)"


@pytest.mark.parametrize("kind", [Audio, Video])
def test_playlists_open_nothing(kind, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    segment = server.routes["/a.ts"] = video_bytes(FRAMES, 5, format="mpegts", sound=TONE)
    (tmp_path / "a.ts").write_bytes(segment)
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    for text in (
        "ffconcat version 1.0\nfile a.ts\n",
        *map(hls.format, ["a.ts", f"{server.url}/a.ts"]),
    ):
        (tmp_path / "list.m3u8").write_text(text)
        with pytest.raises(InputError, match="is a playlist"):
            load(kind("list.m3u8"))
    assert not server.requests


@every_kind
def test_decoding_has_a_time_limit(kind, monkeypatch):
    monkeypatch.setattr(limits, "DECODE_SECONDS", 0)
    with pytest.raises(InputError, match="decoding took longer"):
        load(kind(FILES[kind]))


def test_the_consumers_time_is_not_decoding_time(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(content, "time", clock)
    with open_video(Video(FILES[Video])) as film, open_video(Video(GIF)) as animation:
        sound = stream_audio(Audio(make_wav(np.zeros(16000), 8000)), 8000)
        for steps in (film.frames([0, 2]), animation.frames([0, 1]), sound):
            for _ in steps:
                clock.now += 2 * limits.DECODE_SECONDS
    assert clock.now == 12 * limits.DECODE_SECONDS


DAMAGEABLE = [
    *FILES.items(),
    *((Image, make_image(FRAMES[0], format)) for format in ("PNG", "WEBP", "AVIF", "HEIF")),
    (Audio, make_audio(TONE, 8000, "flac", "flac")),
    (Video, video_bytes(FRAMES, 5, format="matroska")),
    (Video, video_bytes(FRAMES, 5, format="mpegts")),
    (Video, GIF),
]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.integers(0, len(DAMAGEABLE) - 1),
    st.lists(st.tuples(st.integers(0, 9999), st.binary(max_size=4)), min_size=1, max_size=4),
)
def test_damage_ends_in_a_result_or_one_line(choice, edits):
    kind, whole = DAMAGEABLE[choice]
    data = bytearray(whole)
    for position, patch in edits:
        start = position % len(data)
        data[start : start + max(1, len(patch))] = patch
    try:
        outcome = len(load(kind(data))) > 0
    except InputError as error:
        outcome = str(error).isprintable() and str(error).startswith(kind.modality)
    assert outcome


def test_importing_loads_no_heavy_library():
    heavy = {"av", "http.client", "PIL.ImageFile", "pillow_heif", "psutil", "rawpy", "torch"}
    code = f"import sys, inlaid.media.speech; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_tensors_are_read_as_arrays():
    torch = pytest.importorskip("torch")
    picture, sound = noise(8, 12), tone(440, 0.1, 8000).astype(np.float32)
    tensor = torch.from_numpy(picture).permute(2, 0, 1)
    assert_array_equal(load(Image(tensor)), picture)
    assert_array_equal(load(Video(tensor[None])), [picture])
    assert_array_equal(load(Audio(torch.from_numpy(sound), sample_rate=8000)), sound)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_cancelling_does_not_wait_for_a_pipes_writer(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    (left := threading.Event()).set()
    with cancellation.stopped_by(left), pytest.raises(cancellation.Cancelled):
        load_image(Image(path))
    path.write_bytes(b"")  # Lets the abandoned reader end.
