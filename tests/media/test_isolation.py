"""A picture that would be long in one library call is decoded in a child, which can be killed."""

import struct
import subprocess
import sys
import threading

import numpy as np
import PIL.Image
import psutil
import pytest

from inlaid import cancellation, notices
from inlaid.errors import InputError
from inlaid.media import Image, Video, budget, load_image, open_video
from inlaid.media.image import decode_time
from inlaid.media.source import Content
from tests.media.makers import box, make_image, make_tagged, make_tiff, noise
from tests.media.test_whole_pictures import DNG, MOSAIC, several
from tests.server.running import until

FLAT = PIL.Image.new("RGB", (2000, 1600), "teal")


def heavy(format, image=FLAT, **options):
    """A file that is quick to make, and as long as one that is slow to decode."""
    padding = box(b"free", bytes(4 * image.width * image.height))
    return make_image(image, format, **options) + padding


def huge_progressive_jpeg():
    """Only its header is huge."""
    data = make_image(noise(16, 16), "JPEG", progressive=True)
    size = data.index(b"\xff\xc2") + 5
    return data[:size] + struct.pack(">HH", 12_000, 12_000) + data[size + 4 :]


SLOW = {
    "WebP": lambda: heavy("WEBP", method=0),
    "AVIF": lambda: heavy("AVIF", FLAT.resize((1500, 1000)), speed=10),
    "HEIC": lambda: heavy("HEIF", FLAT.resize((1200, 1000)), enc_params={"preset": "ultrafast"}),
    "JPEG 2000": lambda: heavy("JPEG2000", FLAT.resize((1200, 1000))),
    "TIFF": lambda: heavy("TIFF", PIL.Image.new("L", (4000, 2500)), compression="tiff_lzw"),
    "raw": lambda: make_tiff((np.zeros((1000, 1000), np.uint16), MOSAIC | {50706: b"\1\4\0\0"})),
    "progressive JPEG": huge_progressive_jpeg,
    "animation": lambda: heavy("WEBP", method=0, save_all=True, append_images=[FLAT.rotate(9)]),
}


def decode(data, is_video=False):
    if not is_video:
        return [load_image(Image(data))]
    with open_video(Video(data)) as clip:
        return [frame.image for frame in clip.frames(range(len(clip.times)))]


@pytest.fixture
def on_child(monkeypatch):
    """Calls a function with each new child process, when that first asks for the input."""
    seen, read_at = set(psutil.Process().children()), Content.read_at

    def install(function):
        def read_and_look(*arguments):
            if threading.current_thread() is not threading.main_thread():
                for child in set(psutil.Process().children()) - seen:
                    seen.add(child)
                    function(child)
            return read_at(*arguments)

        monkeypatch.setattr(Content, "read_at", read_and_look)

    return install


@pytest.mark.parametrize("kind", SLOW)
def test_cancelling_kills_a_decoder_that_does_not_return(kind, on_child):
    if kind == "raw":
        pytest.importorskip("rawpy")
    data, left, children = SLOW[kind](), threading.Event(), []

    def freeze_and_leave(child):
        child.suspend()
        children.append(child)
        left.set()

    on_child(freeze_and_leave)
    with cancellation.stopped_by(left), pytest.raises(cancellation.Cancelled):
        decode(data, is_video=kind == "animation")
    assert [child.is_running() for child in children] == [False]


def test_a_crash_is_one_clear_error(on_child):
    on_child(psutil.Process.kill)
    with pytest.raises(InputError, match=r"^image \(.*\): its decoder crashed \(\w+ \d+\); scale"):
        decode(huge_progressive_jpeg())


def outcome(data, is_video):
    with notices.collected() as lines:
        try:
            return [(im.mode, im.size, im.tobytes()) for im in decode(data, is_video)], lines
        except InputError as error:
            return str(error), lines


FILES = {
    "rotated, with alpha, in several bands": lambda: make_tagged(noise(700, 500, 4), 6, "WEBP"),
    "pages": lambda: several("TIFF", compression="tiff_lzw"),
    "no end marker": lambda: make_image(noise(64, 96), "JPEG", progressive=True)[:-2],
    "truncated": lambda: make_image(noise(64, 96), "JPEG2000")[:-900],
    "raw": lambda: DNG,
    "animation": lambda: several("WEBP"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_child_gives_the_same_pixels_warnings_and_errors(kind, monkeypatch, on_child):
    if kind == "raw":
        pytest.importorskip("rawpy")
    data, children = FILES[kind](), []
    on_child(children.append)
    expected = outcome(data, kind == "animation")
    assert not children
    monkeypatch.setattr(decode_time, "MAX_SECONDS", 0)
    assert outcome(data, kind == "animation") == expected
    assert children


def test_a_child_has_the_programs_pillow_settings(monkeypatch):
    data = make_image(noise(64, 96), "PNG")[:-900]
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    expected = decode(data)
    monkeypatch.setattr(decode_time, "MAX_SECONDS", 0)
    assert decode(data) == expected


def test_a_child_counts_against_the_budget(monkeypatch):
    claims = []
    monkeypatch.setattr(budget, "claim", claims.append)
    monkeypatch.setattr("inlaid.media.isolation.run", lambda *_: [FLAT])
    decode(huge_progressive_jpeg())
    assert claims[0] > 12 * 12_000**2 + (32 << 20)


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "WEBP", "JPEG"])
def test_a_phones_photo_needs_no_child(format):
    photo = PIL.Image.new("RGB", (4032, 3024), None)
    photo.format = format
    assert not decode_time.needs_child(photo, file_bytes=3_500_000)


PROGRAM = """
import sys, time
from inlaid.media import Image, load_image
from inlaid.media.image import decode_time
from inlaid.media.source import Content
import psutil

def stall(*arguments, read_at=Content.read_at):
    for child in psutil.Process().children():
        print(child.pid, flush=True)
        time.sleep(600)
    return read_at(*arguments)

Content.read_at, decode_time.MAX_SECONDS = stall, 0
load_image(Image(sys.argv[1]))
"""


def test_a_child_ends_with_its_parent_and_does_not_run_its_script(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)  # It has no `__main__` guard.
    FLAT.resize((8, 8)).save(tmp_path / "a.png")
    command = [sys.executable, tmp_path / "program.py", tmp_path / "a.png"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended, seconds=30)
