"""A picture is read whole, or the caller is told what was left out."""

import io
import struct
import sys

import numpy as np
import PIL.Image
import pillow_heif
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inlaid.errors import InputError
from inlaid.media import Image, from_file
from tests.media.makers import box, make_image, make_tagged, make_tiff, noise, png_chunk
from tests.media.test_image import pixels, reopen
from tests.media.test_video import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PHOTO = noise(64, 96)
THUMBNAIL = PHOTO[::8, ::8].copy()
OTHERS = [PIL.Image.fromarray(noise(64, 96, seed=seed)) for seed in (1, 2)]
REDUCED = {254: [1]}
JPEGS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "optimised": {"optimize": True, "subsampling": 0},
    "restarts": {"restart_marker_rows": 1},
}


def several(format, others=OTHERS, **options):
    others = [image.copy() for image in others]  # saving leaves its settings on an image
    return make_image(PHOTO, format, save_all=True, append_images=others, **options)


def raw_file(sensor_tags, first_tags):
    """A thumbnail, and behind it a sensor that saw red above and blue below."""
    sensor = np.zeros((64, 96), np.uint16)
    sensor[:32:2, ::2] = sensor[33::2, 1::2] = 60_000
    return make_tiff((THUMBNAIL, REDUCED | first_tags), (sensor, sensor_tags), nested=True)


MOSAIC = {262: [32803], 33421: [2, 2], 33422: b"\0\1\1\2"}
DNG = raw_file(MOSAIC, {50706: b"\1\4\0\0"})
RAW_FILES = {
    "DNG": DNG,
    "NEF": raw_file({**MOSAIC, 259: [34713]}, {}),
    "ARW": raw_file({259: [32767]}, {}),
    "PEF": make_tiff((PHOTO[..., 0].copy(), {259: [65535]})),
    "CR2": b"II*\0\x10\0\0\0CR\2\0" + bytes(64),
    "CR3": box(b"ftyp", b"crx \0\0\0\1crx isom") + bytes(64),
    "ORF": b"IIRO\x08\0\0\0" + bytes(64),
    "RW2": b"IIU\0\x18\0\0\0" + bytes(64),
    "RAF": b"FUJIFILMCCD-RAW 0201" + bytes(64),
}


@pytest.mark.parametrize("kind", RAW_FILES)
def test_a_raw_file_is_refused_by_name_without_the_extra(kind, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    (tmp_path / "shot").write_bytes(RAW_FILES[kind])
    assert isinstance(from_file(tmp_path / "shot"), Image)
    with pytest.raises(InputError, match=r"is a camera raw file; .*pip install rawpy"):
        pixels(tmp_path / "shot")


def test_a_raw_file_is_developed_with_the_extra():
    pytest.importorskip("rawpy")
    for source in (DNG, reopen(DNG)):
        developed = pixels(source)
        assert developed.shape == (64, 96, 3)
        assert (developed[16, 48].argmax(), developed[48, 48].argmax()) == (0, 2)
    turned = raw_file(MOSAIC, {50706: b"\1\4\0\0", 274: [6]})
    assert_array_equal(pixels(turned), np.rot90(developed, -1))
    with pytest.raises(InputError, match="camera raw file that cannot be developed"):
        pixels(RAW_FILES["RAF"])


@pytest.mark.parametrize(
    "data",
    [
        make_tiff((THUMBNAIL, REDUCED), (PHOTO, {})),
        make_tiff((THUMBNAIL, REDUCED), (PHOTO, {}), nested=True),
        make_tiff((THUMBNAIL, {255: [2]}), (PHOTO, {})),
        make_tiff((THUMBNAIL, {}), (PHOTO, {})),
    ],
    ids=["chained", "nested", "old mark", "unmarked"],
)
def test_a_tiff_that_begins_with_its_thumbnail(data):
    assert_array_equal(pixels(data), PHOTO)
    assert_array_equal(pixels(reopen(data)), PHOTO)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_only_its_end_marker(kind):
    whole = make_tagged(PHOTO, 6, **JPEGS[kind])
    for source in (whole[:-2], whole[:-1], whole[:-2] + bytes(100), reopen(whole[:-2])):
        assert_array_equal(pixels(source), pixels(whole))
    assert_array_equal(read(whole[:-2])[1][0].image, pixels(whole))


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_pixels_is_refused(kind):
    whole = make_image(PHOTO, "JPEG", **JPEGS[kind])
    markers = [whole.rfind(marker) for marker in (b"\xff\xda", b"\xff\xc4", b"\xff\xd1")]
    for cut in [len(whole) // 2, len(whole) - 8, *(at for at in markers if at > 0)]:
        with pytest.raises(InputError, match="truncated"):
            pixels(whole[:cut])


@pytest.mark.parametrize("kind", ["baseline", "optimised", "restarts"])
def test_a_jpeg_whose_end_marker_comes_early_warns(kind):
    whole = make_image(PHOTO, "JPEG", **JPEGS[kind])
    with pytest.warns(UserWarning, match="lacks its last pixels"):
        pixels(whole[: len(whole) // 2] + whole[-2:])
    grey = np.full_like(PHOTO, 128)
    assert_array_equal(pixels(make_image(grey, "JPEG", **JPEGS[kind])), grey)


def test_other_formats_that_lack_only_their_end():
    png = make_image(PHOTO, "PNG")
    commented = png[:-12] + png_chunk(b"tEXt", b"Comment\0" + b"words " * 9)
    webp = make_image(PHOTO, "WEBP", lossless=True, xmp=b"<x:xmpmeta/>" * 4)
    for data in (
        commented[:-20],
        png[:-12],
        webp[:-20],
        webp[:-56],
        make_image(PHOTO, "JPEG2000")[:-2],
    ):
        assert_array_equal(pixels(data), PHOTO)
    with pytest.warns(UserWarning, match="may not be upright"):
        assert_array_equal(pixels(make_tagged(PHOTO, 6, "WEBP", lossless=True)[:-9]), PHOTO)
    for data in (png[:-30], webp[:-70], make_image(PHOTO, "JPEG2000")[:-9]):
        with pytest.raises(InputError, match="truncated"):
            pixels(data)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("TIFF", {}),
        ("TIFF", {"big_tiff": True}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("MPO", {}),
    ],
)
def test_further_pages_are_reported_by_every_route(format, options):
    data = several(format, **options)
    (loaded := reopen(data)).load()
    for source in (data, reopen(data), loaded):
        with pytest.warns(UserWarning, match="has 3 pages or pictures, and only the first"):
            assert_array_equal(pixels(source), reopen(data))
    with pytest.warns(UserWarning, match="has 3 pages"):
        read(data)
    loaded.seek(1)  # a page that the caller chose
    assert_array_equal(pixels(loaded), loaded)


def test_a_tiff_that_is_cut_off_before_its_second_page():
    data = several("TIFF", compression="tiff_lzw")
    with pytest.warns(UserWarning, match="has several pages"):
        assert_array_equal(pixels(data[: len(data) // 2]), PHOTO)


def test_further_pictures_of_a_heif_are_reported():
    collection = pillow_heif.from_pillow(OTHERS[0])
    collection.add_from_pillow(OTHERS[1])
    collection.save(buffer := io.BytesIO(), thumbnails=[32])
    with pytest.warns(UserWarning, match="has 2 pages or pictures"):
        pixels(buffer.getvalue())


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_as_a_picture_is_reported(format):
    for source in (several(format), reopen(several(format))):
        with pytest.warns(UserWarning, match="only its first frame is read; pass its file as a"):
            pixels(source)


def test_previews_and_maps_are_not_pages():
    half = PHOTO[::2, ::2].copy()
    for data in (
        make_tiff((PHOTO, {}), (half, REDUCED), (THUMBNAIL, REDUCED)),
        make_tiff((PHOTO, {}), (half, REDUCED), nested=True),
        make_tiff((PHOTO, {}), (PHOTO[..., 0].copy(), {254: [4]})),
        make_tiff((PHOTO, {}), (THUMBNAIL, {})),
        several("MPO", [PIL.Image.fromarray(half)]),
        several("MPO", [OTHERS[0].convert("L")]),
        make_image(noise(64, 96, 4), "HEIF", thumbnails=[32]),
        make_image(noise(64, 96, 4), "AVIF"),
    ):
        assert pixels(data).shape == PHOTO.shape


@pytest.mark.parametrize(("format", "cut"), [("GIF", 500), ("GIF", 1), ("PNG", 500)])
def test_an_animation_that_ends_at_damage_warns(format, cut):
    with pytest.warns(UserWarning, match="is damaged after frame"):
        clip, _ = read(several(format)[:-cut])
    assert len(clip.times) == (3 if cut == 1 else 2)


def test_the_poster_of_an_apng_is_not_a_frame():
    clip, frames = read(several("PNG", default_image=True, duration=50))
    assert_allclose(clip.times, [0, 0.05])
    assert_array_equal([frame.image for frame in frames], OTHERS)


@pytest.mark.parametrize("size", [(1_000_001, 1), (1, 1_000_001)])
def test_the_sides_are_limited_on_every_route(size):
    thin = PIL.Image.new("1", size)
    header = b"P4 %d %d " % size
    png = make_image(PIL.Image.new("1", (1, 1)), "PNG")
    png = png[:8] + png_chunk(b"IHDR", struct.pack(">II", *size) + png[24:29]) + png[33:]
    for source in (thin, np.zeros(size[::-1], np.uint8), header, png):
        with pytest.raises(InputError, match="over the limit of 1,000,000 a side"):
            pixels(source)
        with pytest.raises(InputError, match="a side"):
            read([source])
