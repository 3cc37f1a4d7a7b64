"""Media made on the spot, for these tests and any others."""

import io
import struct
import wave
import zlib
from fractions import Fraction

import av
import numpy as np
import PIL.Image


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def tone(hertz, seconds, rate, level=0.5):
    return level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def make_image(image, format, **options):
    """The file's bytes, from a Pillow image or an array."""
    if isinstance(image, np.ndarray):
        image = PIL.Image.fromarray(image)
    buffer = io.BytesIO()
    if format == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, format, **options)
    return buffer.getvalue()


def make_tagged(image, orientation, format="JPEG", **options):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return make_image(image, format, exif=exif.tobytes(), **options)


def make_wav(samples, rate):
    """16-bit WAV bytes from [time] or [time, channels]: floats within ±1, or int16."""
    samples = np.asarray(samples)
    if samples.dtype.kind == "f":
        samples = (samples * 32768).round().clip(-32768, 32767)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(1 if samples.ndim == 1 else samples.shape[1])
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes(samples.astype("<i2").tobytes())
    return buffer.getvalue()


def make_audio(samples, rate, format, codec, *, layout="mono", cover=None):
    """Any FFmpeg format, from floats shaped [time] or [time, channels]."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format) as container:
        track = container.add_stream(codec, rate, layout=layout)
        if cover is not None:
            art = container.add_stream("png", width=cover.shape[1], height=cover.shape[0])
            art.pix_fmt = "rgb24"
            art.disposition = av.stream.Disposition.attached_pic
            container.mux(art.encode(av.VideoFrame.from_ndarray(cover)) + art.encode())
        _write_sound(container, track, samples)
    return buffer.getvalue()


def make_video(
    path_or_buffer,
    frames,
    fps,
    *,
    format="mp4",
    codec="libx264",
    stamps=None,
    sound=None,
    configure=None,
    container_options=None,
    **codec_options,
):
    """Encode RGB arrays or Pillow images with even sides; by default as H.264 in MP4.

    `stamps` places the frames at those multiples of 1/fps. `sound` is mono at 16 kHz.
    `configure` is called with the video stream before the first frame.
    """
    frames = [np.asarray(frame) for frame in frames]
    rate = Fraction(fps).limit_denominator(100_000)
    target = path_or_buffer if hasattr(path_or_buffer, "write") else str(path_or_buffer)
    with av.open(target, "w", format, container_options=container_options or {}) as container:
        options = {key: str(value) for key, value in codec_options.items()}
        track = container.add_stream(codec, rate, options)
        track.height, track.width = frames[0].shape[:2]
        track.pix_fmt = "yuv420p"
        if configure:
            configure(track)
        if sound is not None:
            _write_sound(container, container.add_stream("aac", 16000, layout="mono"), sound)
        for stamp, pixels in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = stamp, 1 / rate
            container.mux(track.encode(frame))
        container.mux(track.encode())


def video_bytes(frames, fps, **options):
    buffer = io.BytesIO()
    make_video(buffer, frames, fps, **options)
    return buffer.getvalue()


def _write_sound(container, track, samples):
    interleaved = np.ascontiguousarray(samples, np.float32).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, "flt", track.layout.name)
    frame.sample_rate, frame.pts = track.rate, 0
    container.mux(track.encode(frame) + track.encode())


def make_profile(primaries, gamma, cicp=None):
    """An ICC profile. `primaries` holds the XYZ of red, green and blue under D50; None for grey."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    white, curve = (
        xyz((0.9642, 1, 0.8249)),
        struct.pack(">4s4xIH2x", b"curv", 1, round(gamma * 256)),
    )
    tags = {b"wtpt": white} | ({b"cicp": b"cicp\0\0\0\0" + bytes(cicp)} if cicp else {})
    for channel, values in zip([b"r", b"g", b"b"], primaries or (), strict=False):
        tags |= {channel + b"XYZ": xyz(values), channel + b"TRC": curve}
    tags |= {} if primaries else {b"kTRC": curve}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for tag, data in tags.items():
        table, body = table + struct.pack(">4sII", tag, start + len(body), len(data)), body + data
    kind = b"mntrRGB XYZ " if primaries else b"mntrGRAYXYZ "
    fields = start + len(body), b"\2\0\0\0", kind, b"acsp", white[8:]
    return struct.pack(">I4x4s12s12x4s28x12s48x", *fields) + table + body


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def with_png_chunk(data, kind, fields):
    """The PNG with one more chunk, after its header."""
    return data[:33] + png_chunk(kind, fields) + data[33:]


def box(kind, *contents):
    """One box of an MP4, HEIF or JPEG 2000 file."""
    return struct.pack(">I", 8 + sum(map(len, contents))) + kind + b"".join(contents)


def make_tiff(*pictures, nested=False):
    """Uncompressed, from pairs of an array and {tag: integers, or bytes}. With `nested`, the second
    is a sub-directory of the first."""
    data, link = bytearray(b"II*\0\0\0\0\0"), 4
    for number, (pixels, extra) in enumerate(pictures):
        height, width, samples = np.atleast_3d(pixels).shape
        tags = {256: [width], 257: [height], 258: [8 * pixels.itemsize], 259: [1], 277: [samples]}
        tags |= {262: [2 if samples == 3 else 1], 273: [len(data)], 279: [pixels.nbytes], **extra}
        tags |= {330: [0]} if nested and not number else {}
        data += pixels.tobytes()
        struct.pack_into("<I", data, link, len(data))
        data += struct.pack("<H", len(tags))
        for tag, values in sorted(tags.items()):
            if isinstance(values, bytes):
                data += struct.pack("<HHI4s", tag, 1, len(values), values)
            elif len(values) == 2:
                data += struct.pack("<HHI2H", tag, 3, 2, *values)
            else:
                data += struct.pack(
                    "<HHII", tag, 4 if tag in (254, 273, 279, 330) else 3, 1, *values
                )
            link = len(data) - 4 if tag == 330 else link
        link = link if 330 in tags else len(data)
        data += bytes(4)
    return bytes(data)
