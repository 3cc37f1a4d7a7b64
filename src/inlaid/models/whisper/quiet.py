"""Where nobody can be speaking. Given silence or a steady noise, Whisper makes words up."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from inlaid.models.whisper.trunk import ROW_SAMPLES

BANDS, BAND_BINS, FIRST_BIN = 8, 10, 2  # A bin is 50 Hz, so they span 100 to 4,100 Hz.
SYLLABLE_ROWS = 9  # A sound counts if it lasts for most of these, which a click does not.
# Powers, where white noise of variance 1 has 1 in each bin.
RISE = 4  # Over the band's own background.
INAUDIBLE = 1e-9  # Above the dither of 16 bits.
LEAKAGE = 1e-6  # Of the loudest band, into the others.


def sounding(samples: NDArray[np.float32]) -> NDArray[np.bool_]:
    """For each row's worth of samples, whether it rises from the background as speech does."""
    frames = np.pad(samples, (0, -len(samples) % ROW_SAMPLES)).reshape(-1, ROW_SAMPLES)
    taper = np.hanning(ROW_SAMPLES)
    bins = np.fft.rfft(frames * taper)[:, FIRST_BIN : FIRST_BIN + BANDS * BAND_BINS]
    power = (abs(bins) ** 2).reshape(-1, BANDS, BAND_BINS).mean(axis=2) / (taper**2).sum()
    padded = np.pad(power, [(SYLLABLE_ROWS // 2,) * 2, (0, 0)], mode="symmetric")
    lasting = np.median(sliding_window_view(padded, SYLLABLE_ROWS, axis=0), axis=2)
    least = np.maximum(INAUDIBLE, LEAKAGE * lasting.max(axis=1, keepdims=True))
    return (lasting > np.maximum(least, RISE * np.quantile(lasting, 0.1, axis=0))).any(axis=1)
