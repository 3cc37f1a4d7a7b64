import io
import struct
import tracemalloc

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inlaid.errors import InputError
from inlaid.media import Audio, limits, load_audio, stream_audio
from tests.media.makers import make_audio, make_wav, noise, tone, video_bytes

RATE = 16000
TONE = tone(440, 1, RATE)


def samples(source, **options):
    result = load_audio(Audio(source, **options), RATE)
    assert (result.dtype, result.ndim) == (np.float32, 1)
    return result


def pitch(signal):
    return np.abs(np.fft.rfft(signal)).argmax() * RATE / len(signal)


def test_integers_are_scaled_when_nothing_is_resampled():
    stored = np.array([-32768, -1, 0, 16384, 32767], np.int16)
    assert_array_equal(samples(make_wav(stored, RATE)), stored / 32768)
    assert_array_equal(samples(stored, sample_rate=RATE), stored / 32768)


@pytest.mark.parametrize(
    ("format", "codec", "step"),
    [
        ("wav", "pcm_u8", 2**-7),
        ("wav", "pcm_s24le", 2**-23),  # FFmpeg gives this one the extensible header
        ("wav", "pcm_s32le", 2**-23),
        ("wav", "pcm_s64le", 2**-23),
        ("wav", "pcm_f32le", 2**-23),
        ("wav", "pcm_f64le", 2**-23),
        ("aiff", "pcm_s16be", 2**-15),
        ("flac", "flac", 2**-15),
    ],
)
def test_every_depth_gives_the_same_waveform(format, codec, step):
    assert_allclose(samples(make_audio(TONE, RATE, format, codec)), TONE, atol=step)


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp3", "libmp3lame"),
        ("mp4", "aac"),
        ("ipod", "aac"),
        ("adts", "aac"),
        ("webm", "libopus"),
        ("ogg", "libopus"),
    ],
)
def test_compressed_formats_are_found_in_memory(format, codec):
    result = samples(make_audio(tone(440, 1, 48000), 48000, format, codec))
    assert len(result) == pytest.approx(RATE, abs=2 * 1024 / 3)  # an AAC frame at either end
    assert pitch(result) == pytest.approx(440, abs=1)


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 44101, 192000])
def test_resampling_keeps_time_and_level(rate):
    stored = tone(440, 3, rate).astype(np.float32)
    result = samples(make_audio(stored, rate, "wav", "pcm_f32le"))
    assert len(result) == 3 * RATE
    assert_allclose(result[100:-100], tone(440, 3, RATE)[100:-100], atol=1e-3)
    assert_array_equal(samples(stored, sample_rate=rate), result)


def test_resampling_does_not_alias():
    assert np.abs(samples(tone(12000, 1, 48000), sample_rate=48000)[100:-100]).max() < 1e-3


@pytest.mark.parametrize("channels", [2, 6, 8, 13])
def test_channels_are_averaged(channels):
    stored = np.random.default_rng(0).integers(-32768, 32768, (500, channels), np.int16)
    for source in (make_wav(stored, RATE), stored, stored.T):
        assert_allclose(samples(source, sample_rate=RATE), stored.mean(1) / 32768, atol=1e-7)


@pytest.mark.parametrize(("layout", "channels"), [("stereo", 2), ("7.1", 8), ("hexadecagonal", 16)])
def test_planar_channels_are_averaged(layout, channels):
    stored = np.zeros((RATE, channels))
    stored[:, -1] = TONE
    data = make_audio(stored, RATE, "nut", "pcm_s16le_planar", layout=layout)
    assert_allclose(samples(data), TONE / channels, atol=2**-15)


def test_a_change_of_rate_and_channels_midway():
    first = make_audio(tone(440, 1, 32000), 32000, "adts", "aac")
    stereo = np.stack([tone(880, 1, 48000)] * 2, axis=1)
    result = samples(first + make_audio(stereo, 48000, "adts", "aac", layout="stereo"))
    assert pitch(result[: RATE // 2]) == pytest.approx(440, abs=2)
    assert pitch(result[-RATE // 2 :]) == pytest.approx(880, abs=2)


def test_nothing_is_lost_or_shifted_in_a_long_recording():
    stored = np.zeros(95 * 44100)
    stored[[29 * 44100, 61 * 44100, 94 * 44100]] = 0.9
    result = samples(make_wav(stored, 44100))
    assert len(result) == 95 * RATE
    assert np.flatnonzero(result > 0.2).tolist() == [29 * RATE, 61 * RATE, 94 * RATE]


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_damaged_packet_does_not_shift_what_follows():
    whole = make_audio(tone(440, 2, RATE), RATE, "mp4", "aac")
    with av.open(io.BytesIO(whole)) as container:
        packet = list(container.demux())[5]
    broken = whole[: packet.pos] + b"\x21" * packet.size + whole[packet.pos + packet.size :]
    assert len(samples(broken)) == len(samples(whole))
    assert_allclose(samples(broken)[RATE:], samples(whole)[RATE:], atol=0.01)


def test_streaming_holds_little_and_equals_loading():
    item = Audio(make_wav(tone(440, 120, 8000), 8000))
    whole = load_audio(item, RATE)
    assert_array_equal(np.concatenate(list(stream_audio(item, RATE))), whole)
    tracemalloc.start()
    try:
        assert sum(len(piece) for piece in stream_audio(item, RATE)) == len(whole)
        assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 8
    finally:
        tracemalloc.stop()


def test_samples_stay_within_full_scale():
    stored = np.array([0.5, 3, -3, np.nan, np.inf], np.float32)
    assert_array_equal(samples(make_audio(stored, RATE, "wav", "pcm_f32le")), [0.5, 1, -1, 0, 1])
    square = np.sign(tone(100, 1, 44100))  # rings past ±1 when it is filtered
    assert np.abs(samples(square, sample_rate=44100)).max() == 1


def test_the_sound_of_a_video():
    assert pitch(samples(video_bytes([noise(16, 16)], 1, sound=TONE))) == pytest.approx(440, abs=1)
    with pytest.raises(InputError, match="no sound track"):
        samples(video_bytes([noise(16, 16)], 1))


@pytest.mark.parametrize("placeholder", [0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_written_to_a_pipe_is_not_truncated(placeholder):
    data = bytearray(make_wav(TONE, RATE))
    data[4:8] = data[40:44] = struct.pack("<I", placeholder)
    assert len(samples(data)) == RATE


@pytest.mark.parametrize(
    ("format", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("mp4", "aac"), ("webm", "libopus")],
)
@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_truncated_files_are_refused(format, codec):
    data = make_audio(tone(440, 4, RATE), RATE, format, codec)
    with pytest.raises(InputError, match="truncated"):
        samples(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.array([0, np.nan]), "NaN"),
        (TONE * 32767, "scale them"),
        (np.arange(100), "int64 does not say how loud"),
        (np.zeros((2, 2, 100)), "not shaped like sound"),
        (np.zeros(0), "is empty"),
        (make_wav(np.zeros(0), RATE), "no samples"),
        (make_wav(np.zeros(1), 48000), "too short"),
        (make_wav(np.zeros(9), 2_000_000), "sample rate"),
        (make_wav(np.zeros(13 * 3600), 1), "limit of 12 hours"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_sound_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        next(stream_audio(Audio(source, sample_rate=RATE), RATE))


def test_the_length_limit_holds_when_the_header_understates(monkeypatch):
    data = bytearray(make_audio(tone(440, 5, RATE), RATE, "flac", "flac"))
    data[22:26] = struct.pack(">I", RATE)  # the count of samples in STREAMINFO
    monkeypatch.setattr(limits, "DURATION_SECONDS", 3)
    pieces = stream_audio(Audio(data), RATE)
    assert len(next(pieces)) == RATE
    with pytest.raises(InputError, match="runs longer than the limit"):
        list(pieces)
