"""Chooses among a file's sound tracks, and warns the caller when there was a choice."""

from collections.abc import Sequence
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from inlaid.media.errors import input_error, shorten, warn

_MOST_LISTED = 8
_SECONDARY = {
    Disposition.comment: "commentary",
    Disposition.visual_impaired: "audio description",
    Disposition.descriptions: "audio description",
}


class Track(NamedTuple):
    number: int  # from 1, among the sound tracks
    is_supported: bool
    is_default: bool
    is_secondary: bool  # a commentary or an audio description
    label: str  # its number, and what the file says about it


def sound_tracks(container: InputContainer) -> list[Track]:
    """The file's sound tracks, in the order that a player prefers them."""
    tracks = []
    for number, stream in enumerate(container.streams.audio, 1):
        is_supported = stream.codec_context is not None
        roles = [word for flag, word in _SECONDARY.items() if flag in stream.disposition]
        words = [stream.language, stream.metadata.get("title"), *roles[:1]]
        words.append(None if is_supported else "unsupported codec")
        about = ", ".join(shorten(word, 40) for word in words if word and word != "und")
        label = f"{number} ({about})" if about else str(number)
        is_default = Disposition.default in stream.disposition
        tracks.append(Track(number, is_supported, is_default, bool(roles), label))
    return sorted(tracks, key=lambda t: (not t.is_supported, not t.is_default, t.is_secondary))


def sound_track(container: InputContainer) -> av.AudioStream | None:
    """The sound track that a player would take, if there is any."""
    tracks = sound_tracks(container)
    return container.streams.audio[tracks[0].number - 1] if tracks else None


def require_track(name: str, tracks: Sequence[Track], number: int | None) -> Track:
    """Return track `number`, or by default the preferred track. Raises if it cannot be decoded."""
    if not tracks:
        raise input_error(name, "has no sound track", "pass it as Video")
    track = next((track for track in tracks if number in (None, track.number)), None)
    if track is None:
        raise input_error(name, f"has no sound track {number}", f"choose track {_listed(tracks)}")
    if not track.is_supported:
        raise input_error(name, "its sound has an unsupported codec", "convert it to WAV or FLAC")
    return track


def warn_of_choice(name: str, tracks: Sequence[Track], taken: Track) -> None:
    loss = f"has {len(tracks)} sound tracks, and only track {taken.label} was used"
    if taken != tracks[0]:
        loss += f", since track {tracks[0].number} is silent"
    others = [track for track in tracks if track != taken]
    warn(name, loss, f"set track to {_listed(others)} for another")


def _listed(tracks: Sequence[Track]) -> str:
    labels = [track.label for track in sorted(tracks)[:_MOST_LISTED]]
    return " or ".join(labels) + " and so on" * (len(tracks) > _MOST_LISTED)
