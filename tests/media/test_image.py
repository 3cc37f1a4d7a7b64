import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inlaid.errors import InputError
from inlaid.media import Image, limits, load_image
from tests.media.makers import make_image, make_tagged, noise

PICTURE = noise(16, 24)
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "ICO", "JPEG2000"]

# What to do to the stored pixels, from the definition of each tag value.
UPRIGHT = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}


def pixels(source):
    image = load_image(Image(source))
    assert image.mode == "RGB"
    return np.asarray(image)


def grey(levels):
    return np.stack([levels] * 3, axis=-1)


def reopen(data):
    return PIL.Image.open(io.BytesIO(data))


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("stored", [PICTURE, PICTURE[..., 0]], ids=["colour", "grey"])
def test_ordinary_files_match_the_reference_loader(stored, format, orientation):
    data = make_tagged(stored, orientation, format)
    assert_array_equal(pixels(data), PIL.ImageOps.exif_transpose(reopen(data)).convert("RGB"))


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("PNG", {}),
        ("WEBP", {"lossless": True}),
        ("TIFF", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
    ],
)
def test_orientation_is_applied_once_by_every_route(format, options, orientation):
    data = make_tagged(PICTURE, orientation, format, **options)
    for source in (data, reopen(data), load_image(Image(data))):
        assert_array_equal(pixels(source), UPRIGHT[orientation](PICTURE))


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
def test_phone_formats_are_turned_once(format):
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:32, :32] = 255
    assert_array_equal(pixels(make_tagged(stored, 6, format)) > 127, UPRIGHT[6](stored) > 127)


def test_broken_tags_do_not_hide_the_picture():
    assert_array_equal(pixels(make_image(PICTURE, "PNG", exif=b"not exif at all")), PICTURE)


@pytest.mark.parametrize("format", FORMATS)
def test_format_is_found_by_content(format, tmp_path):
    path = tmp_path / "misnamed.txt"
    path.write_bytes(
        make_image(PIL.Image.new("RGB", (32, 32), (200, 40, 90)), format, lossless=True)
    )
    assert_allclose(pixels(path), np.full((32, 32, 3), (200, 40, 90)), atol=3)


@pytest.mark.parametrize("format", FORMATS)
def test_truncated_files_are_refused(format):
    data = make_image(noise(16, 16) if format == "ICO" else noise(64, 64), format)
    with pytest.raises(InputError, match="truncated"):
        pixels(data[: len(data) // 2])


@pytest.mark.parametrize("format", ["EPS", "PCX", "TGA"])
def test_unlisted_formats_stay_closed(format):
    with pytest.raises(InputError, match="not an image"):
        pixels(make_image(PICTURE, format))


@pytest.mark.parametrize("mode", PIL.Image.MODES)
def test_every_mode_shows_black_and_white(mode):
    board = np.array([[0, 255], [255, 0]], np.uint8)
    if mode.startswith("I;16"):
        image = PIL.Image.frombytes(mode, (2, 2), (board * np.uint16(257)).tobytes())
    else:
        via = {"La": "LA", "RGBa": "RGBA"}.get(mode, "RGB")
        image = PIL.Image.fromarray(board).convert(via).convert(mode)
    assert_allclose(pixels(image), grey(board), atol=1)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (RAMP * np.uint16(257), "PNG"),
        (RAMP * np.uint16(257), "TIFF"),
        (RAMP * np.uint16(257), "PPM"),
        (RAMP.astype(np.int32), "TIFF"),
        (RAMP * np.int32(257), "TIFF"),
        (RAMP * np.int32(1 << 23), "TIFF"),
        (RAMP / np.float32(255), "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        (RAMP * np.float32(8) - 1000, "TIFF"),
    ],
)
def test_deep_grey_is_scaled_not_clipped(values, format):
    assert_array_equal(pixels(make_image(values, format)), grey(RAMP))


def test_deep_grey_where_zero_is_white():
    data = make_image(RAMP * np.uint16(257), "TIFF", tiffinfo={262: 0})
    assert_array_equal(pixels(data), grey(255 - RAMP))


def test_16_bit_colour_is_the_same_from_file_and_array():
    deep = PICTURE * np.uint16(256) + 200
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 24, 16, "rgb48be"
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(deep, "rgb48be")) + encoder.encode()
    assert_array_equal(pixels(bytes(packet)), PICTURE)
    assert_array_equal(pixels(deep), PICTURE)


def test_cmyk_jpeg_is_converted_even_with_a_broken_profile():
    red = PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    for options in ({}, {"icc_profile": b"broken"}):
        assert_array_equal(pixels(make_image(red, "JPEG", **options))[0, 0], (255, 0, 0))


def test_cmyk_goes_through_its_profile():
    # A press on which any ink prints black: a table from the 16 corners of CMYK to Lab.
    ramp = bytes(range(256))
    identity = struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    corners = b"\xff\x80\x80" + b"\x00\x80\x80" * 15
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(
        ">I4x4s12s12x4s88x", 144 + len(table), b"\2\0\0\0", b"prtrCMYKLab ", b"acsp"
    )
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    inks = PIL.Image.frombytes("CMYK", (2, 1), bytes([0, 0, 0, 0, 255, 0, 0, 0]))
    data = make_image(inks, "TIFF", icc_profile=profile)
    assert_allclose(pixels(data), grey(np.array([[255, 0]])), atol=1)


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_is_blended_onto_white(channels):
    stored = noise(16, 24, channels)
    alpha = stored[..., -1:] / 255
    expected = np.broadcast_to(stored[..., :-1] * alpha + 255 * (1 - alpha), (16, 24, 3))
    for source in (stored, PIL.Image.fromarray(stored), make_image(stored, "PNG")):
        assert_allclose(pixels(source), expected, atol=0.51)


@pytest.mark.parametrize(
    ("image", "format", "key"),
    [
        (PIL.Image.fromarray(RAMP).convert("P"), "GIF", 7),
        (PIL.Image.fromarray(RAMP).convert("P"), "PNG", b"\xff" * 7 + b"\0"),
        (RAMP, "PNG", 7),
        (grey(RAMP), "PNG", (7, 7, 7)),
        (RAMP * np.uint16(257), "PNG", 7 * 257),
    ],
)
def test_a_transparent_colour_becomes_white(image, format, key):
    data = make_image(image, format, transparency=key)
    assert_array_equal(pixels(data), grey(np.where(RAMP == 7, 255, RAMP)))


def test_an_animation_gives_its_first_frame():
    red, blue = (PIL.Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    with pytest.warns(UserWarning, match="only its first frame"):
        assert_array_equal(pixels(make_image(red, "GIF", save_all=True, append_images=[blue])), red)


@pytest.mark.parametrize("shape", [(1, 1), (27, 257), (1, 70_000), (3, 5), (4, 3)])
def test_any_size_or_aspect(shape):
    stored = noise(*shape)
    assert_array_equal(pixels(make_image(stored, "PNG")), stored)
    assert_array_equal(pixels(stored), stored)


def test_a_callers_image_is_left_alone():
    tagged = reopen(make_tagged(PICTURE, 6))
    palette = reopen(make_image(PIL.Image.fromarray(RAMP).convert("P"), "PNG", transparency=7))
    for image in (tagged, palette, PIL.Image.fromarray(PICTURE)):
        image.load()
        before = image.tobytes(), dict(image.info), dict(image.getexif()), image.getpalette("RGBA")
        load_image(Image(image)).paste("red", (0, 0, 8, 8))
        after = image.tobytes(), image.info, dict(image.getexif()), image.getpalette("RGBA")
        assert after == before


def test_threads_can_share_an_unloaded_image():
    stored = noise(400, 400)
    shared = reopen(make_image(stored, "PNG"))
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(pixels, [shared] * 8):
            assert_array_equal(result, stored)


def test_an_image_whose_file_was_closed_says_so(tmp_path):
    PIL.Image.fromarray(PICTURE).save(tmp_path / "a.png")
    with PIL.Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(InputError, match="closed before it was read"):
        pixels(image)


@pytest.mark.parametrize(
    "array",
    [
        PICTURE.transpose(2, 0, 1),
        np.asfortranarray(PICTURE),
        PICTURE / 255,
        (PICTURE / 255).astype(np.float16),
        (PICTURE * np.uint16(257)).astype(">u2"),
        PICTURE.tolist(),
    ],
)
def test_array_layouts_and_types(array):
    assert_array_equal(pixels(array), PICTURE)


def test_grey_arrays():
    for array in (RAMP, RAMP[None], RAMP[..., None]):
        assert_array_equal(pixels(array), grey(RAMP))
    assert_array_equal(pixels(RAMP > 9), grey((RAMP > 9) * 255))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.full((8, 8), np.nan), "NaN"),
        (PICTURE.astype(float), "scale them to 0..1"),
        (np.full((8, 8), -1), "scale them to 0..255"),
        (np.zeros((8, 8, 8), np.uint8), "not shaped like an image"),
        (np.zeros((0, 8, 3), np.uint8), "is empty"),
        (PIL.Image.new("RGB", (0, 8)), "is empty"),
        (np.zeros((8, 8), complex), "complex"),
        ([[1, 2], [3]], "cannot be read as an array"),
    ],
)
def test_unusable_pixels_are_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        pixels(source)


@pytest.mark.parametrize(
    ("size", "cause"), [((16320, 12240), "truncated"), ((20000, 20000), "over the limit")]
)
def test_the_header_is_judged_before_decoding(size, cause):
    """Neither file has the pixels it claims; only the 200-megapixel one gets to find that out."""
    data = make_image(PIL.Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(InputError, match=cause):
        pixels(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:43])


def test_the_pixel_limit_holds_on_every_route(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 16 * 24 - 1)
    for source in (PICTURE, PIL.Image.fromarray(PICTURE), make_image(PICTURE, "HEIF")):
        with pytest.raises(InputError, match="24 x 16 pixels is over the limit"):
            pixels(source)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "HEIF", "AVIF", "BMP"])
def test_pillows_settings_neither_apply_nor_change(format, monkeypatch):
    data = make_image(PICTURE, format)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    assert pixels(data).shape == PICTURE.shape
    assert PIL.Image.MAX_IMAGE_PIXELS == 10
    assert "HEIF" not in PIL.Image.OPEN
