"""Voice activity detection from the energy in frequency bands, without a model.

Given silence or a steady noise, Whisper makes words up. Beside a far louder sound, it misses them.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from inlaid.models.whisper.trunk import ROW_SAMPLES, SAMPLE_RATE

Samples = NDArray[np.float32]
Mask = NDArray[np.bool_]

BANDS, BAND_BINS, FIRST_BIN = 8, 10, 2  # A bin is 50 Hz, so they span 100 to 4,100 Hz.
# In rows, of 20 ms.
SYLLABLE_ROWS = 9  # A sound counts if it lasts for most of these, which a click does not.
SECOND = SAMPLE_RATE // ROW_SAMPLES
PAUSE_ROWS, CUT_ROWS, LONG_PAUSE_ROWS = 10, 15, 75
FAINT_SPEECH_ROWS = 30  # More than a breath.
# Powers, where white noise of variance 1 has 1 in each bin.
RISE = 4  # Over the band's own background.
INAUDIBLE = 1e-9  # Above the dither of 16 bits.
LEAKAGE = 1e-6  # Of the loudest band, into the others.
FAINT = 1e-3  # Of the loudest row.
ORDINARY = 1e-2  # What faint speech is raised to, unless all else is quieter.


class VoiceActivity:
    """A window's sound, row by row. Methods take and give positions in samples.

    `sounding` marks the rows that rise from the background. `syllables` marks those that also fall
    back within a second, as speech does, and are not faint. `samples` is the window with its faint
    speech made louder; ordinary speech is left as it is.
    """

    def __init__(self, samples: Samples) -> None:
        power = _band_powers(samples)
        reach = SYLLABLE_ROWS // 2
        lasting = np.sort(_neighbours(power, reach))[..., reach]  # The running median.
        least = np.maximum(INAUDIBLE, LEAKAGE * lasting.max(axis=1, keepdims=True))
        # The highest of the lows nearby follows a step in the noise, but not a syllable.
        lows = _running(np.minimum, lasting, SECOND // 2)
        nearby = _running(np.maximum, lows, SECOND // 2)
        syllables = (lasting > np.maximum(least, RISE * nearby)).any(axis=1)
        overall = np.quantile(lasting, 0.1, axis=0)
        self.sounding: Mask = syllables | (lasting > np.maximum(least, RISE * overall)).any(axis=1)

        self._levels = power.mean(axis=1)
        peaks = _running(np.maximum, self._levels, PAUSE_ROWS // 2)
        faint, gains = peaks < FAINT * peaks.max(), np.ones(len(peaks))
        for first, last in _runs(faint):
            if syllables[first:last].sum() >= FAINT_SPEECH_ROWS:
                spoken = self._levels[first:last][syllables[first:last]]
                wanted = min(ORDINARY, peaks.max())
                # The run's edges may hold the fading of what was loud, which is raised less.
                loudest = np.maximum(np.quantile(spoken, 0.95), peaks[first:last])
                gains[first:last] = np.sqrt(np.maximum(1, wanted / loudest))
                faint[first:last] = False
        self.syllables: Mask = syllables & ~faint
        self.samples = samples
        if gains.max() > 1:
            smooth = np.interp(
                np.arange(len(samples)) / ROW_SAMPLES - 0.5, range(len(gains)), gains
            )
            self.samples = (samples * smooth).clip(-1, 1).astype(np.float32)

    def first_sound(self, start: int = 0) -> int:
        """Where sound first rises from `start` on; the window's length if it never does."""
        row = start // ROW_SAMPLES
        found = np.flatnonzero(self.sounding[row:])
        return (row + int(found[0])) * ROW_SAMPLES if len(found) else len(self.samples)

    def speech_seconds(self, start: int = 0, end: int | None = None) -> float:
        last = None if end is None else max(end, 0) // ROW_SAMPLES
        return float(self.syllables[start // ROW_SAMPLES : last].sum()) / SECOND

    def next_pause(self, position: int) -> int:
        """Where the sound at `position` dies away, if that is within a second. Else `position`."""
        row = position // ROW_SAMPLES
        for first, last in _runs(~self.syllables[row : row + SECOND + PAUSE_ROWS]):
            if last - first >= PAUSE_ROWS:
                return position + first * ROW_SAMPLES
        return position

    def long_pause(self, start: int, end: int) -> int | None:
        """The middle of the first long pause in that range that has speech on both sides."""
        row = start // ROW_SAMPLES
        for first, last in _runs(~self.syllables[row : end // ROW_SAMPLES]):
            middle = (row + (first + last) // 2) * ROW_SAMPLES
            sides = self.speech_seconds(start, middle), self.speech_seconds(middle, end)
            if last - first >= LONG_PAUSE_ROWS and min(sides) >= 0.5:
                return middle
        return None

    def best_pause(self, start: int) -> int | None:
        """The late end of the longest pause from `start` on, where later ones count for more."""
        pauses = [
            (min(last - first, SECOND) * last, last - min(last - first, 2 * PAUSE_ROWS) // 2)
            for first, last in _runs(~self.syllables)
            if last - first >= CUT_ROWS and last * ROW_SAMPLES > start
        ]
        return max(pauses)[1] * ROW_SAMPLES if pauses else None

    def without_pauses(self, start: int, end: int, least: int) -> tuple[int, int]:
        """The part of a range with the most syllables, between pauses of `least` samples."""
        row = start // ROW_SAMPLES
        spoken = self.syllables[row : end // ROW_SAMPLES]
        pauses = [run for run in _runs(~spoken) if (run[1] - run[0]) * ROW_SAMPLES >= least]
        edges = [0, *(edge for pause in pauses for edge in pause), len(spoken)]
        parts = zip(edges[::2], edges[1::2], strict=True)
        first, last = max(
            parts, key=lambda part: (spoken[part[0] : part[1]].sum(), part[1] - part[0])
        )
        return (row + first) * ROW_SAMPLES, (row + last) * ROW_SAMPLES

    def quietest(self, start: int, end: int) -> int:
        """The middle of the deepest pause in that range."""
        levels = _neighbours(self._levels, PAUSE_ROWS).mean(axis=-1)
        first = start // ROW_SAMPLES
        return (first + int(levels[first : end // ROW_SAMPLES + 1].argmin())) * ROW_SAMPLES


def sounding(samples: Samples) -> Mask:
    """For each row's worth of samples, whether it rises from the background as speech does."""
    return VoiceActivity(samples).sounding


def _band_powers(samples: Samples) -> NDArray[np.float64]:
    """The mean power in each band, `[rows, BANDS]`."""
    frames = np.pad(samples, (0, -len(samples) % ROW_SAMPLES)).reshape(-1, ROW_SAMPLES)
    taper = np.hanning(ROW_SAMPLES)
    bins = np.fft.rfft(frames * taper)[:, FIRST_BIN : FIRST_BIN + BANDS * BAND_BINS]
    power: NDArray[np.float64] = (abs(bins) ** 2).reshape(-1, BANDS, BAND_BINS).mean(axis=2)
    return power / float((taper**2).sum())


def _neighbours(rows: NDArray[np.float64], reach: int) -> NDArray[np.float64]:
    """A view with a new last axis, which holds each row and `reach` rows on either side."""
    padded = np.pad(rows, [(reach, reach)] + [(0, 0)] * (rows.ndim - 1), mode="symmetric")
    return sliding_window_view(padded, 2 * reach + 1, axis=0)


def _running(extreme: np.ufunc, rows: NDArray[np.float64], reach: int) -> NDArray[np.float64]:
    """The minimum or maximum within `reach` of each row, found over spans that double."""
    rows = np.pad(rows, [(reach, reach)] + [(0, 0)] * (rows.ndim - 1), mode="edge")
    span = 1
    while step := min(span, 2 * reach + 1 - span):
        rows, span = extreme(rows[:-step], rows[step:]), span + step
    return rows


def _runs(mask: Mask) -> list[list[int]]:
    """The first index of each run of true values, and the one after its last."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    runs: list[list[int]] = edges.reshape(-1, 2).tolist()
    return runs
