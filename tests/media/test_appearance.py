"""What a file states about how it is shown holds in every format that can state it."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pillow_heif
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.media.makers import (
    box,
    make_image,
    make_profile,
    make_tagged,
    noise,
    png_chunk,
    video_bytes,
    with_png_chunk,
)
from tests.media.test_image import UPRIGHT, pixels, reopen
from tests.media.test_video import read, reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PICTURE = noise(32, 48)
# Red, green and blue in XYZ under D50, as their ICC profiles have them.
SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
P3 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
ADOBE = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]
PROPHOTO = [(0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)]
TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
COLOURS = np.array([(200, 60, 50), (70, 170, 90), (60, 90, 200), (128, 128, 128), (40, 40, 40)])
PQ, HLG = 16, 18
BEST = {"quality": 100, "subsampling": "4:4:4", "lossless": True}


def still_light(levels):
    return ((levels / 255 + 0.055) / 1.055) ** 2.4


def video_light(levels):
    return (levels / 255) ** 2.4


STILL_LIGHT = still_light(COLOURS)


def chart(values):
    """A square of 16 pixels for each colour in 0..1."""
    return np.rint(255 * np.asarray(values)).astype(np.uint8)[None].repeat(16, 0).repeat(16, 1)


def squares(image):
    return np.asarray(image)[8, 8::16].astype(int)


def in_bt2020(light, transfer):
    """The signal for BT.709 light, by ITU-R BT.2087 and BT.2100, with white at 203 nits."""
    light = light @ np.transpose(TO_BT2020)
    if transfer == PQ:
        power = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        scene = 0.203 * light * (0.203 * light @ [[0.2627], [0.678], [0.0593]]) ** (-0.2 / 1.2)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return 1.055 * light ** (1 / 2.4) - 0.055 if transfer == 13 else light ** (1 / 2.4)


def tagged_video(frame, primaries, transfer, format="mp4", codec="libx264"):
    def tag(track):
        track.pix_fmt = "yuv444p10le" if codec == "libx264" else "yuv444p"
        track.codec_context.color_primaries, track.codec_context.color_trc = primaries, transfer

    return video_bytes([frame], 1, format=format, codec=codec, configure=tag, crf=1)


def with_property(data, kind, fields):
    """The HEIF or AVIF with another property, in the place and the bytes of a colour profile."""
    start = data.index(b"colrprof") - 4
    size = int.from_bytes(data[start : start + 4])
    changed = bytearray(data)
    changed[start : start + size] = box(kind, fields.ljust(size - 8, b"\0"))
    if kind == b"clap":  # it must be marked essential, so mark all of the first item's properties
        count = data.index(b"ipma") + 14
        for link in range(count + 1, count + 1 + data[count]):
            changed[link] |= 0x80
    return bytes(changed)


def coded_still(stored, format, primaries, transfer):
    if format == "PNG":
        return with_png_chunk(
            make_image(stored, "PNG"), b"cICP", bytes([primaries, transfer, 0, 1])
        )
    if format == "JPEG":
        profile = make_profile(SRGB, 2.2, cicp=[primaries, transfer, 0, 1])
        return make_image(stored, "JPEG", icc_profile=profile, **BEST)
    data = bytearray(make_image(stored, format, **BEST))
    struct.pack_into(">HH", data, data.index(b"colrnclx") + 8, primaries, transfer)
    return bytes(data)


@pytest.mark.parametrize(
    ("transfer", "format", "codec"),
    [
        (HLG, "mov", "libx264"),
        (PQ, "mp4", "libx264"),
        (HLG, "webm", "libvpx-vp9"),
        (14, "mpegts", "libx264"),
    ],
)
def test_hdr_and_wide_video_looks_as_its_ordinary_twin(transfer, format, codec):
    """Compared as signals, whose rounding to 8 bits is the error that the file itself has."""
    stored = chart(in_bt2020(video_light(COLOURS), transfer))
    shown = squares(read(tagged_video(stored, 9, transfer, format, codec))[1][0].image)
    assert_allclose(255 * in_bt2020(video_light(shown), transfer), squares(stored), atol=2)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_highlights_are_compressed_not_clipped(transfer):
    light = np.array([[1.0], [1.5], [3], [4.9]]).repeat(3, 1)
    data = tagged_video(chart(in_bt2020(light, transfer)), 9, transfer)
    levels = squares(read(data)[1][0].image)[:, 1]
    assert levels[0] >= 235
    assert (np.diff(levels) > 0).all()


@pytest.mark.parametrize(
    ("format", "transfer"),
    [*((f, t) for f in ("PNG", "AVIF", "HEIF") for t in (PQ, HLG, 13)), ("JPEG", PQ)],
)
def test_hdr_and_wide_stills_look_as_their_ordinary_twins(format, transfer):
    stored = chart(in_bt2020(STILL_LIGHT, transfer))
    data = coded_still(stored, format, 9, transfer)
    opened = pillow_heif.HeifImageFile(io.BytesIO(data)) if format == "HEIF" else reopen(data)
    stored = reopen(data) if format == "AVIF" else stored  # its encoder rounds
    for source in (data, opened, opened):
        signal = in_bt2020(still_light(squares(pixels(source))), transfer)
        assert_allclose(255 * signal, squares(stored), atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000"])
@pytest.mark.parametrize(("primaries", "gamma"), [(PROPHOTO, 1.8), (SRGB, 1)])
def test_a_profile_far_from_srgb_is_applied(format, primaries, gamma):
    stored = chart((STILL_LIGHT @ SRGB @ np.linalg.inv(primaries)) ** (1 / gamma))
    profile = make_profile(primaries, gamma)
    data = make_image(stored, format, icc_profile=profile, **({} if format == "TIFF" else BEST))
    if format == "JPEG2000":
        header = data[data.index(b"ihdr") - 4 :][:22]
        header = box(b"jp2h", header, box(b"colr", b"\2\0\0", profile))
        data = data[: data.index(b"jp2h") - 4] + header + data[data.index(b"jp2c") - 4 :]
    stored = reopen(data) if format == "AVIF" else stored  # its encoder rounds
    light = still_light(squares(pixels(data))) @ SRGB @ np.linalg.inv(primaries)
    assert_allclose(255 * light ** (1 / gamma), squares(stored), atol=2)


def test_linear_light_by_gamma_chunk_or_grey_profile():
    linear = with_png_chunk(
        make_image(chart(STILL_LIGHT), "PNG"), b"gAMA", struct.pack(">I", 100_000)
    )
    assert_allclose(squares(pixels(linear)), COLOURS, atol=3)
    grey = make_image(chart(STILL_LIGHT[:, 0]), "TIFF", icc_profile=make_profile(None, 1))
    assert_allclose(squares(pixels(grey))[:, 1], COLOURS[:, 0], atol=3)


def test_colours_near_srgb_are_left_as_the_reference_loader_leaves_them():
    plain = make_image(PICTURE, "PNG")
    profiles = [make_profile(*args) for args in [(P3, 2.2), (ADOBE, 2.2), (SRGB, 1.8), (None, 1.8)]]
    for data in (
        *(make_image(PICTURE, "JPEG", icc_profile=profile) for profile in [*profiles, b"broken"]),
        with_png_chunk(plain, b"cICP", bytes([12, 13, 0, 1])),
        with_png_chunk(plain, b"gAMA", struct.pack(">I", 45_455)),
        with_png_chunk(plain, b"cHRM", struct.pack(">8I", 31270, 32900, *[0] * 6)),
        make_image(PICTURE, "PNG", dpi=(204, 196)),
        make_image(PICTURE, "JPEG", dpi=(72, 1)),
    ):
        assert_array_equal(pixels(data), reopen(data))


@pytest.mark.parametrize("format", ["TIFF", "PNG", "JPEG", "BMP"])
def test_unequal_resolutions_are_made_square(format):
    assert pixels(make_image(PICTURE, format, dpi=(204, 98))).shape == (67, 48, 3)
    assert pixels(reopen(make_image(PICTURE, format, dpi=(100, 200)))).shape == (32, 96, 3)


@pytest.mark.parametrize("format", ["TIFF", "PNG", "JPEG"])
def test_a_still_is_made_square_before_it_is_turned(format):
    assert pixels(make_tagged(PICTURE, 6, format, dpi=(200, 100))).shape == (48, 64, 3)


@pytest.mark.parametrize("format", ["AVIF", "HEIF"])
@pytest.mark.parametrize(("orientation", "shape"), [(1, (64, 192, 3)), (6, (192, 64, 3))])
def test_a_stated_pixel_aspect(format, orientation, shape):
    data = make_tagged(noise(64, 96), orientation, format, icc_profile=bytes(64))
    assert pixels(with_property(data, b"pasp", struct.pack(">II", 2, 1))).shape == shape


CLAP = struct.pack(">4IiIiI", 32, 1, 16, 1, -4, 1, 2, 1)  # rows 10 to 26, columns 4 to 36


def test_the_crop_of_an_avif():
    data = make_image(PICTURE, "AVIF", icc_profile=bytes(64))
    assert_array_equal(pixels(with_property(data, b"clap", CLAP)), pixels(data)[10:26, 4:36])


@pytest.mark.parametrize("format", ["mp4", "mov", "matroska"])
def test_the_crop_of_a_videos_container(format):
    def tag(track):  # makes room for the crop
        track.codec_context.color_primaries = track.codec_context.color_trc = 1
        track.codec_context.colorspace = track.codec_context.color_range = 1

    whole = video_bytes([PICTURE], 1, format=format, configure=tag)
    data = bytearray(whole)
    if format == "matroska":
        start = data.index(b"\x55\xb0")
        size = 3 + (data[start + 2] & 127)
        crops = b"\x54\xcc\x81\x04\x54\xbb\x81\x0a\x54\xdd\x81\x0c\x54\xaa"
        data[start : start + size] = crops + bytes([0x80 + size - 15]) + (6).to_bytes(size - 15)
    else:
        for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
            start = data.rindex(kind) - 4
            struct.pack_into(">I", data, start, int.from_bytes(data[start : start + 4]) + 40)
        data[start + 86 : start + 86] = box(b"clap", CLAP)
    assert_array_equal(read(data)[1][0].image, reference(whole)[0][10:26, 4:36])


@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_orientation_in_jpeg_2000(orientation):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    xmp = bytes.fromhex("be7acfcb97a942e89c71999491e3afac") + b'tiff:Orientation="%d"' % orientation
    for fields in (b"JpgTiffExif->JP2" + exif.tobytes()[6:], xmp):
        data = make_image(PICTURE, "JPEG2000") + box(b"uuid", fields)
        assert_array_equal(pixels(data), UPRIGHT[orientation](PICTURE))


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_every_frame_of_an_animation_is_turned_and_converted(format):
    rest = [PIL.Image.fromarray(chart(STILL_LIGHT[::-1]))]
    options = {"icc_profile": make_profile(SRGB, 1), "lossless": True, "append_images": rest}
    data = make_tagged(chart(STILL_LIGHT), 3, format, save_all=True, **options)
    assert_allclose([squares(f.image) for f in read(data)[1]], [COLOURS[::-1], COLOURS], atol=6)


def drawn(*words, size=(192, 64)):
    """Words of those colours, side by side on nothing."""
    image = PIL.Image.new("RGBA", size, (255, 255, 255, 0))
    for number, colour in enumerate(words):
        ink = PIL.Image.new("L", size)
        PIL.ImageDraw.Draw(ink).text((8 + 96 * number, 12), "Hill", 255, font_size=40)
        image.paste(colour, mask=ink.point(lambda level: 255 * (level > 127)))
    return image


def contrast(shown, image):
    """The least by which a drawn pixel differs from the background."""
    shown, is_ink = np.asarray(shown).astype(int), np.asarray(image)[..., 3] > 0
    return abs(shown[is_ink] - shown[0, 0]).max(axis=1).min()


@pytest.mark.parametrize(
    "words",
    [["white"], ["#eeeeee"], ["white", "black"], ["white", "red"], ["#fff8f0", "navy"]],
    ids=" ".join,
)
def test_lettering_on_nothing_can_be_read(words):
    image = drawn(*words)
    files = [make_image(image, f, lossless=True) for f in ("PNG", "WEBP", "GIF", "TIFF")]
    routes = [image, image.convert("RGBa"), np.asarray(image), np.asarray(image) * np.uint16(257)]
    for source in [*files, *routes, make_image(image.quantize(8), "PNG")]:
        assert contrast(pixels(source), image) >= 100


def test_white_lettering_in_grey_and_by_colour_key():
    image = drawn("white")
    ink = np.asarray(image)[..., 3]
    deep = np.where(ink[..., None].repeat(3, 2), 0xFFFF, 0xFE00).astype(">u2")
    header = struct.pack(">IIBB3x", *image.size, 16, 2)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in deep))
    chunks = [(b"IHDR", header), (b"tRNS", b"\xfe\0" * 3), (b"IDAT", rows), (b"IEND", b"")]
    for source in (
        make_image(image.convert("LA"), "PNG"),
        make_image(ink, "PNG", transparency=0),
        make_image(ink * np.uint16(257), "PNG", transparency=0),
        make_image(np.dstack([ink] * 3), "PNG", transparency=(0, 0, 0)),
        b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks),
    ):
        assert contrast(pixels(source), image) == 255


def test_a_small_white_caption_beside_a_large_cut_out():
    image = drawn("white", size=(800, 600))
    PIL.ImageDraw.Draw(image).ellipse((300, 150, 700, 550), "orange")
    assert contrast(pixels(image), image) >= 100


def test_cut_outs_whose_white_is_part_of_something_keep_white():
    card, sticker, outlined = (PIL.Image.new("RGBA", (300, 200)) for _ in range(3))
    PIL.ImageDraw.Draw(card).rounded_rectangle((10, 10, 290, 190), 30, "white")
    PIL.ImageDraw.Draw(card).text((40, 40), "A note", "black")
    PIL.ImageDraw.Draw(sticker).ellipse((60, 10, 240, 190), "red", "white", 12)
    PIL.ImageDraw.Draw(outlined).text(
        (20, 40), "Hill", "white", font_size=120, stroke_width=2, stroke_fill="black"
    )
    for image in (card, sticker, outlined, drawn("black"), drawn("yellow"), drawn()):
        white = PIL.Image.new("RGBA", image.size, "white")
        assert_array_equal(pixels(image), PIL.Image.alpha_composite(white, image).convert("RGB"))


@pytest.mark.parametrize("kind", ["png", "libvpx-vp9", "WEBP", "PNG", "GIF", "arrays", "files"])
def test_all_frames_share_a_background_that_suits_them_all(kind):
    images = [drawn("black"), drawn("white")]
    if kind in ("arrays", "files"):
        source = [np.asarray(i) if kind == "arrays" else make_image(i, "PNG") for i in images]
    elif kind.isupper():
        options = {"disposal": 2} if kind == "GIF" else {"lossless": True}
        source = make_image(images[0], kind, save_all=True, append_images=images[1:], **options)
    else:
        format, layout = ("mov", "rgba") if kind == "png" else ("webm", "yuva420p")
        source = video_bytes(
            images,
            1,
            format=format,
            codec=kind,
            configure=lambda t: setattr(t, "pix_fmt", layout),
            lossless=1,
        )
    for index, image in enumerate(images):
        shown = read(source, [index])[1][0].image
        assert shown.getpixel((0, 0)) == (128, 128, 128)
        assert contrast(shown, image) >= 100
