"""No sound is lost to phase, timestamps, tracks or headers, and what is lost is told."""

import io
import struct
import warnings
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from numpy.testing import assert_allclose, assert_array_equal

from inlaid.errors import InputError
from inlaid.media import Audio, from_file, load_audio
from tests.media.makers import make_audio, make_wav, noise, tone

RATE = 16000
HISS = np.random.default_rng(0).integers(-8000, 8000, 3 * RATE) / 32768
PCM = {"wav": "pcm_s16le", "w64": "pcm_s16le", "aiff": "pcm_s16be", "au": "pcm_s16be"}
PCM |= {"caf": "pcm_s16le", "rf64": "pcm_s16le"}


def heard(source, **options):
    """The samples, and all the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samples = load_audio(Audio(source, sample_rate=RATE, **options), RATE)
    return samples, "\n".join(str(warning.message) for warning in caught)


def quietly(source, **options):
    samples, told = heard(source, **options)
    assert not told
    return samples


def pitch(signal):
    return np.abs(np.fft.rfft(signal)).argmax() * RATE / len(signal)


def bursts(signal):
    """The start and end of each sound, in seconds."""
    loud = np.abs(signal[: len(signal) // 160 * 160]).reshape(-1, 160).max(axis=1) > 0.1
    return np.flatnonzero(np.diff(loud, prepend=False, append=False)) / 100


@pytest.mark.parametrize(
    ("gains", "level"),
    [
        ((1, -1), 1),
        ((1, -0.7), 0.85),
        ((1, -1, 0, 0, 0, 0), 1 / 3),
        ((0, 0, 1, 0, -0.5, -0.5), 1 / 3),
    ],
)
def test_channels_in_opposite_phase_do_not_cancel(gains, level):
    stored = HISS[:, None] * gains
    for source in make_wav(stored, RATE), stored, stored.T:
        assert_allclose(quietly(source)[100:], level * HISS[100:], atol=1e-4)


def test_a_phase_that_changes_midway_is_followed():
    sign = np.where((np.arange(len(HISS)) + 4800) // 11200 % 2, -1, 1)
    mono = quietly(np.stack([HISS, sign * HISS]))
    assert np.isclose(mono, HISS, atol=1e-6).mean() > 0.99


def test_wide_stereo_is_still_the_plain_mean():
    voice = sum(tone(130 * n, 3, RATE, 0.1 / n**0.5) for n in range(1, 20))
    for right in HISS, np.roll(voice, 16), 0 * voice, 0.25 - 0.1 * voice:
        assert_allclose(quietly(np.stack([voice, right])), (voice + right) / 2, atol=1e-6)


def film(format, *tracks, codec="aac", origin=0, retime=None, configure=None):
    """A short picture from `origin` on. A track is a list of (start, samples), in seconds.

    `retime` maps the time of each packet of sound to another.
    """
    buffer = io.BytesIO()
    with av.open(buffer, "w", format) as container:
        picture = container.add_stream("libx264", 5, {"bf": "0"}, width=16, height=16)
        streams = [container.add_stream(codec, RATE, layout="mono") for _ in tracks]
        if configure:
            configure(*streams)
        for number in range(3):
            frame = av.VideoFrame.from_ndarray(noise(16, 16))
            frame.pts, frame.time_base = 5 * origin + number, Fraction(1, 5)
            container.mux(picture.encode(frame))
        container.mux(picture.encode())
        for stream, pieces in zip(streams, tracks, strict=True):
            joined = np.concatenate([samples for _, samples in pieces]).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(joined[None], "flt", "mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            edges = np.cumsum([0, *(len(samples) for _, samples in pieces)])
            for packet in stream.encode(frame) + stream.encode():
                index = np.clip(edges.searchsorted(packet.pts, "right") - 1, 0, len(pieces) - 1)
                time = origin + pieces[index][0] + (packet.pts - edges[index]) / RATE
                packet.pts = packet.dts = round((retime or float)(time) * RATE)
                container.mux(packet)
    return buffer.getvalue()


def beep(hertz=440, seconds=1):
    return tone(hertz, seconds, RATE)


PADDED = np.r_[beep(seconds=0.3) * 0, beep(), beep(seconds=0.3) * 0]


@pytest.mark.parametrize(
    ("format", "origin"),
    [("matroska", 0), ("mp4", 0), ("mpegts", 0), ("mpegts", 5000), ("flv", 0), ("matroska", 60)],
)
def test_a_late_start_and_a_gap_keep_their_times(format, origin):
    data = film(format, [(4, PADDED), (20, PADDED)], origin=origin)
    assert bursts(quietly(data)) == pytest.approx([4.3, 5.3, 20.3, 21.3], abs=0.1)


@pytest.mark.parametrize("format", ["matroska", "mp4", "mpegts"])
def test_timestamps_that_overlap_are_caught_up_with(format):
    sound = np.r_[beep(seconds=20), np.zeros(RATE), PADDED]
    data = film(format, [(0, sound)], retime=lambda time: 0.97 * time)
    expected = 0.97 * np.array([0, 20, 21.3, 22.3])
    assert bursts(quietly(data)) == pytest.approx(expected, abs=0.15)


def test_a_gap_costs_no_more_than_its_file():
    samples, told = heard(film("matroska", [(0, PADDED), (40_000, PADDED)]))
    assert bursts(samples) == pytest.approx([0.3, 1.3, 1.9, 2.9], abs=0.1)
    assert "was closed" in told


def test_joined_streams_start_over_and_keep_their_gaps():
    one = film("mpegts", [(0, PADDED), (3, PADDED)])
    starts = bursts(quietly(one + one))[::2]
    assert np.diff(starts) == pytest.approx([3, 1.7, 3], abs=0.15)


@pytest.mark.parametrize(
    "parts",
    [
        [("ogg", "libopus", 48000, "mono"), ("ogg", "libopus", 48000, "stereo")],
        [("ogg", "flac", 8000, "mono"), ("ogg", "libopus", 48000, "mono")],
        [("wav", "pcm_s16le", 16000, "mono"), ("wav", "pcm_s24le", 44100, "stereo")],
    ],
)
def test_recordings_joined_end_to_end_are_all_heard(parts):
    data = b""
    for hertz, (format, codec, rate, layout) in zip((440, 880), parts, strict=True):
        stored = np.stack([tone(hertz, 1, rate)] * (1 + (layout == "stereo")), axis=1)
        data += make_audio(stored, rate, format, codec, layout=layout)
    samples = quietly(data)
    assert len(samples) == pytest.approx(2 * RATE, abs=200)
    assert [pitch(samples[:RATE]), pitch(samples[RATE:])] == pytest.approx([440, 880], abs=2)


def with_tracks(first, second, *flags):
    def configure(*streams):
        for stream, flag, language in zip(streams, flags, ("eng", "fra"), strict=True):
            stream.disposition, stream.metadata["language"] = flag, language

    return film("matroska", [(0, first)], [(0, second)], configure=configure)


@pytest.mark.parametrize(
    ("first", "flags", "taken", "words"),
    [
        (
            beep(),
            (0, Disposition.default),
            880,
            "only track 2 (fra) was used; set track to 1 (eng)",
        ),
        (beep(), (Disposition.default,) * 2, 440, "2 sound tracks"),
        (beep(), (Disposition.comment, Disposition.original), 880, "1 (eng, commentary)"),
        (beep(), (Disposition.visual_impaired, Disposition.original), 880, "audio description"),
        (0 * beep(), (Disposition.default, 0), 880, "track 1 is silent"),
    ],
)
def test_a_choice_of_track_is_a_players_and_is_told(first, flags, taken, words):
    samples, told = heard(with_tracks(first, beep(880), *flags))
    assert pitch(samples) == pytest.approx(taken, abs=2)
    assert words in told


def test_an_unsupported_track_is_named():
    data = with_tracks(beep(), beep(880), Disposition.default, 0).replace(b"A_AAC", b"A_XYZ", 1)
    samples, told = heard(data)
    assert pitch(samples) == pytest.approx(880, abs=2)
    assert "1 (eng, unsupported codec)" in told
    with pytest.raises(InputError, match="unsupported codec"):
        heard(data, track=1)


def test_a_track_can_be_chosen():
    data = with_tracks(beep(), beep(880), 0, Disposition.default)
    assert [pitch(quietly(data, track=n)) for n in (1, 2)] == pytest.approx([440, 880], abs=2)
    for source, track, cause in (data, 3, "no sound track 3"), (data, 0, "0"), (HISS, 2, "array"):
        with pytest.raises(InputError, match=cause):
            heard(source, track=track)


def pcm_file(format):
    if format != "rf64":
        return make_audio(HISS, RATE, format, PCM[format])
    wav = make_wav(HISS, RATE)
    sizes = struct.pack("<4sIQQQI", b"ds64", 28, len(wav) + 28, 2 * len(HISS), len(HISS), 0)
    return b"RF64\xff\xff\xff\xffWAVE" + sizes + wav[12:40] + b"\xff" * 4 + wav[44:]


def stating(format, size):
    """A file whose header gives its sound that many bytes."""
    data = bytearray(pcm_file(format))
    name, skip, code, header = {
        "wav": (b"data", 4, "<I", 0),
        "rf64": (b"ds64", 16, "<Q", 0),
        "w64": (b"data", 16, "<Q", 24),
        "aiff": (b"SSND", 4, ">I", 8),
        "au": (b".snd", 8, ">I", 0),
        "caf": (b"data", 4, ">Q", 4),
    }[format]
    struct.pack_into(code, data, data.index(name) + skip, size + header * bool(size))
    if format in ("wav", "aiff"):
        struct.pack_into(code, data, 4, size + 36 * bool(size))
    return bytes(data)


@pytest.mark.parametrize("format", PCM)
@pytest.mark.parametrize("size", [0, 2 * RATE, 0x7F000000])
def test_a_misstated_length_costs_no_sound(tmp_path, format, size):
    (path := tmp_path / "sound").write_bytes(stating(format, size))
    assert_array_equal(quietly(from_file(path).source), HISS)


@pytest.mark.parametrize("size", [0, 2 * RATE, 6 * RATE, 0xFFFFFF00])
@pytest.mark.parametrize(
    "trailer",
    [
        b"LIST\x14\0\0\0INFOINAM\x08\0\0\0a title\0" + b"id3 \x0a\0\0\0ID3\3" + bytes(6),
        b"TAG" + b"a title".ljust(125),
    ],
    ids=["chunks", "tag"],
)
def test_metadata_after_the_sound_is_not_heard(size, trailer):
    assert_array_equal(quietly(stating("wav", size) + trailer), HISS)


@pytest.mark.parametrize("count", [0, 20])
def test_a_short_count_in_flac_or_mp3_costs_no_sound(count):
    flac = bytearray(make_audio(HISS, RATE, "flac", "flac"))
    flac[22:26] = struct.pack(">I", count * 576)
    assert len(quietly(flac)) == len(HISS)
    mp3 = bytearray(make_audio(beep(seconds=3), RATE, "mp3", "libmp3lame"))
    struct.pack_into(">I", mp3, mp3.index(b"Info") + 8, count)
    assert bursts(quietly(mp3)) == pytest.approx([0, 3], abs=0.15)


COMPRESSED = {"flac": "flac", "webm": "libopus", "ogg": "libopus", "mp3": "libmp3lame"}


@pytest.mark.parametrize("format", [*PCM, *COMPRESSED])
def test_a_missing_end_is_told(format):
    sound = np.tile(HISS, 3)
    data = (
        pcm_file(format) if format in PCM else make_audio(sound, RATE, format, COMPRESSED[format])
    )
    whole = quietly(data)
    samples, told = heard(data[: len(data) * 95 // 100])
    assert 0.85 < len(samples) / len(whole) < 1
    assert "is truncated" in told


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "aac"), ("flac", "flac"), ("ogg", "libopus")]
)
def test_a_damaged_stretch_is_told_and_shifts_nothing(format, codec):
    data = bytearray(make_audio(np.r_[HISS, HISS, np.zeros(RATE), PADDED], RATE, format, codec))
    data[len(data) // 3 : len(data) // 3 + 2000] = b"\x21" * 2000
    samples, told = heard(data)
    assert bursts(samples)[-2:] == pytest.approx([7.3, 8.3], abs=0.1)
    assert "damaged" in told


@pytest.mark.parametrize("tag", [b"TAG" + bytes(125), b"APETAGEX" + bytes(range(250))])
def test_a_tag_after_an_mp3_is_no_damage(tag):
    data = make_audio(HISS, RATE, "mp3", "libmp3lame")
    assert len(quietly(data + tag)) == pytest.approx(len(HISS), abs=1200)
