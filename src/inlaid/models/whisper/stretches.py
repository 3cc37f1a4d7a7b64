"""Cuts a long recording at pauses, into stretches that can be transcribed at the same time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from inlaid.models.whisper.vad import Samples, VoiceActivity

# In windows. A short recording stays whole, and sound without a pause is still cut in the end.
LONGEST_WHOLE, LONGEST_STRETCH = 4, 10


class Stretch(NamedTuple):
    position: int  # In samples from the recording's start.
    samples: Samples


def stretches(pieces: Iterator[Samples], window: int) -> Iterator[Stretch]:
    """Each ends at a pause late in a window, so that most take one pass of the encoder."""
    ahead, position = np.empty(0, np.float32), 0

    def has_more_than(length: int) -> bool:
        nonlocal ahead
        parts, held = [ahead], len(ahead)
        while held <= length and (more := next(pieces, None)) is not None:
            parts.append(more)
            held += len(more)
        ahead = np.concatenate(parts) if parts[1:] else ahead
        return held > length

    def next_cut() -> int:
        for end in range(window, (LONGEST_STRETCH + 1) * window, window):
            if not has_more_than(end):
                return len(ahead)
            sound = VoiceActivity(ahead[end - window : end])
            if (pause := sound.best_pause(2 * window // 3)) is not None:
                return end - window + pause
        return end - window + sound.quietest(window // 2, window)

    is_long = has_more_than(LONGEST_WHOLE * window)
    while has_more_than(0):
        cut = next_cut() if is_long else len(ahead)
        yield Stretch(position, ahead[:cut])
        ahead, position = ahead[cut:], position + cut
