"""Qwen3-VL's processor with Jina's picture sizes and choice of frames, and with sound."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import InputError
from inlaid.media import Audio, Clip, Image, Media, Video, load_image, open_video, stream_audio
from inlaid.media.errors import warn
from inlaid.media.source import Content
from inlaid.media.survey import has_sound
from inlaid.models.jina.config import is_nano
from inlaid.models.jina.sound import MAX_SAMPLES, Sound
from inlaid.models.qwen3_vl.processor import END, START, CanvasProcessor
from inlaid.models.qwen3_vl.tower import TowerConfig
from inlaid.models.sizing import positive
from inlaid.models.whisper.trunk import HOP, SAMPLE_RATE
from inlaid.prompt import Placeholder, Prompt, Span
from inlaid.weights import Checkpoint

OPTION_NAMES = (
    "size",
    "min_pixels",
    "max_pixels",
    "resample",
    "image_mean",
    "image_std",
    "max_frames",
    "picture_size",
    "audio_seconds",
)
# Jina's code sets these over whatever the checkpoint says.
SETTINGS: dict[str, dict[str, Any]] = {
    "image": {"min_pixels": 262_144, "max_pixels": 1_310_720},
    "video": {
        "size": {"shortest_edge": 262_144, "longest_edge": 12_845_056},
        "max_frames": 32,
        "cap_pixels_per_frame": False,
    },
}
STILLS = 8  # The frames of a video, where each is a picture of a fixed size.
NOMINAL_FPS = 24  # The reference is not told the frames' times, and assumes this rate.


class JinaProcessor(CanvasProcessor):
    """`picture_size` and `audio_seconds` fit media as an encoder of fixed shapes needs them."""

    def __init__(
        self, checkpoint: Checkpoint, tower: TowerConfig, options: Mapping[str, Any]
    ) -> None:
        super().__init__(checkpoint, tower, options, SETTINGS)
        config = checkpoint.config
        self._marks_pictures = not is_nano(config)
        if self._marks_pictures:
            image, video = self.placeholders["image"], self.placeholders["video"]
        else:
            token_id = config.get("image_token_index") or config["image_token_id"]
            image = video = Placeholder("<image>", token_id)
        audio = Placeholder("<|audio_pad|>", config["audio_token_id"])
        self.placeholders = {"image": image, "video": video, "audio": audio}

        unit = tower.patch_size * tower.merge
        side, seconds = positive(options, "picture_size", 0), positive(options, "audio_seconds", 0)
        if side % unit:
            raise ValueError(f"picture_size must be a multiple of {unit}, not {side}")
        if seconds * SAMPLE_RATE > MAX_SAMPLES:
            raise ValueError(f"audio_seconds is at most {MAX_SAMPLES // SAMPLE_RATE}")
        self._side, self._samples = int(side), round(seconds * SAMPLE_RATE)
        self._stills = int(positive(options, "max_frames", STILLS))
        self.longest_span = (self._side // unit) ** 2 or self.longest_span

    def picture_size(self) -> int:
        """The side of the square that pictures and frames are squeezed into, or 0 for none."""
        return self._side

    def sound_lengths(self) -> Sequence[int]:
        """Fixed lengths in samples, ascending. Sound is padded to the first that holds it."""
        return [self._samples] if self._samples else []

    def expand(self, item: Media) -> Iterator[str | Span]:
        if isinstance(item, Audio):
            yield self._sound(item).span()
        elif isinstance(item, Video) and not self.picture_size():
            yield from super().expand(item)
        else:
            assert isinstance(item, Image | Video)
            yield START * self._marks_pictures
            yield from self._squares(item) if self.picture_size() else super().expand(item)
            yield END * self._marks_pictures

    def annotate(self, prompt: Prompt) -> Prompt:
        """Positions count up through media as through text."""
        return prompt

    def sound_track(self, video: Content) -> Audio | None:
        """A video's sound, if any. As in the reference, it is cut to the limit, not refused."""
        if self.picture_size() or not has_sound(Audio(video)):
            return None
        limit = self._longest_sound()
        samples = _beginning(Audio(video), limit + 1)
        if len(samples) > limit:
            loss = f"this model hears only the first {limit / SAMPLE_RATE:g} s of a video's sound"
            warn(video.name, loss, "cut it into pieces")
        return Audio(samples[:limit], sample_rate=SAMPLE_RATE) if len(samples) > 2 * HOP else None

    def _longest_sound(self) -> int:
        return max(self.sound_lengths(), default=MAX_SAMPLES)

    def _sound(self, item: Audio) -> Sound:
        limit = self._longest_sound()
        samples = _beginning(item, limit + 1)
        if len(samples) > limit:
            raise InputError(
                f"{item!r} is too long: this model hears {limit / SAMPLE_RATE:g} s at most; "
                "cut it into pieces"
            )
        if len(samples) <= 2 * HOP:
            raise InputError(f"{item!r} is too short: this model needs over 20 ms")
        length = next((n for n in self.sound_lengths() if n >= len(samples)), len(samples))
        return Sound(samples, length - len(samples))

    def _squares(self, item: Image | Video) -> Iterator[Span]:
        size = (self.picture_size(),) * 2
        if isinstance(item, Image):
            yield self._span("image", [self._image.pixels(load_image(item), size)])
            return
        with open_video(item) as clip:
            for frame in clip.frames(_spaced(clip, item, item.max_frames or self._stills)):
                yield self._span("video", [self._image.pixels(frame.image, size)])

    def _sample(self, clip: Clip, item: Video) -> list[int]:
        return _spaced(clip, item, item.max_frames or self._max_frames)

    def _around(self, first: int, times: Sequence[float]) -> tuple[str, str]:
        if not self._marks_pictures:
            return "", ""
        return super()._around(first, [(first + i) / NOMINAL_FPS for i in range(len(times))])


def _spaced(clip: Clip, item: Video, most: int) -> list[int]:
    total = len(clip.times)
    wanted = math.ceil(min(clip.duration * item.fps - 1e-6, total)) if item.fps else total
    return [int(index) for index in np.linspace(0, total - 1, max(1, min(wanted, most)))]


def _beginning(item: Audio, count: int) -> NDArray[np.float32]:
    """Decodes the first `count` samples or a few more, and none of the rest."""
    pieces = []
    with closing(stream_audio(item, SAMPLE_RATE)) as stream:
        for piece in stream:
            pieces.append(piece)
            if (count := count - len(piece)) <= 0:
                break
    return np.concatenate(pieces)
