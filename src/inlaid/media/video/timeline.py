"""Finds when each frame of a track is shown, by reading its packets without decoding them."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray

from inlaid.media import limits
from inlaid.media.errors import damaged

_DEFAULT_RATE = 25
_DECODE_ORDER_FORMATS = ("avi", "asf")  # they store no presentation times, so FFmpeg guesses


@dataclass(frozen=True)
class Timeline:
    """A track's frame times and entry points, which are the keyframes where decoding can begin.

    Packets are numbered in stored order, and frames in the order that they are shown.
    """

    times: NDArray[np.float64]  # [frames] seconds from the first
    duration: float
    frame_of_packet: NDArray[np.intp]  # [packets]
    entry_packets: NDArray[np.intp]  # [entries] where decoding can begin; the first is packet 0
    entry_frames: NDArray[np.intp]  # [entries] the first frame that beginning there yields
    in_decode_order: bool  # frame_of_packet holds the right numbers, but not on the right packets

    def entry_before(self, frame: int, earlier: int = 0) -> int:
        """The last entry from which `frame` decodes, stepped back by `earlier` entries."""
        return max(0, int(self.entry_frames.searchsorted(frame, "right")) - 1 - earlier)


def read_timeline(
    track: av.VideoStream, packets: Iterable["av.Packet[av.VideoStream]"], name: str
) -> Timeline:
    base = track.time_base or Fraction(1, av.time_base)
    tick = float(base)
    usual_step = max(1, round(1 / (float(track.guessed_rate or _DEFAULT_RATE) * tick)))
    stamps, steps, shown, entries = array("q"), array("q"), array("b"), [0]
    shift, last_dts, has_stamps = 0, None, False
    for number, packet in enumerate(packets):
        limits.check_frames(name, number + 1)
        pts, dts = packet.pts, packet.dts
        if dts is not None:
            if last_dts is not None and dts < last_dts - steps[-1]:  # joined recordings
                shift += last_dts + steps[-1] - dts
            last_dts = dts
        if pts is not None:
            has_stamps = True
            stamps.append(pts + shift)
        else:
            stamps.append(stamps[-1] + steps[-1] if number else 0)
        steps.append(max(packet.duration or 0, 0) or usual_step)
        shown.append(not packet.is_discard)  # an edit list hides frames that others depend on
        if packet.is_keyframe and number:
            entries.append(number)

    all_stamps, is_shown = np.asarray(stamps), np.asarray(shown, bool)
    frame_stamps, first_packets = np.unique(all_stamps[is_shown], return_index=True)
    if not len(frame_stamps):
        raise damaged(name, "no frames")
    # Rounded once, so that at a steady rate they equal index / rate to the bit.
    times = (frame_stamps - frame_stamps[0]) * float(base.numerator) / base.denominator
    duration = float(times[-1] + np.asarray(steps)[is_shown][first_packets[-1]] * tick)
    limits.check_duration(name, duration)
    frame_of_packet = frame_stamps.searchsorted(all_stamps)
    is_guessed = not has_stamps or track.container.format.name in _DECODE_ORDER_FORMATS
    never_reordered = bool((np.diff(all_stamps) >= 0).all())
    return Timeline(
        times=times,
        duration=duration,
        frame_of_packet=frame_of_packet,
        entry_packets=np.array(entries),
        entry_frames=np.maximum.accumulate([0, *frame_of_packet[entries[1:]]]),
        in_decode_order=is_guessed and never_reordered and bool(track.codec_context.has_b_frames),
    )
