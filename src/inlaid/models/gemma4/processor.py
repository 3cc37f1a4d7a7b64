"""Sizes pictures, picks a video's frames and makes spectrograms, as the reference does."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image as Pillow

from inlaid.media import Audio, Image, Media, Video, load_image, open_video, stream_audio
from inlaid.models.family import processor_settings
from inlaid.models.gemma4.audio import AudioConfig
from inlaid.models.gemma4.vision import VisionConfig
from inlaid.models.grid import Canvas
from inlaid.models.mel import htk_filters
from inlaid.models.pixels import Normalization, Pixels, resized
from inlaid.models.sizing import nearest_frames, positive
from inlaid.prompt import Placeholder, Processor, Span, digest_of
from inlaid.weights import Checkpoint
from inlaid.weights.settings import section

OPTION_NAMES = ("max_soft_tokens", "max_soft_tokens_per_frame", "num_frames")
BUDGETS = (70, 140, 280, 560, 1120)  # The numbers of tokens for a picture that it was trained on.
RATE, HOP, FRAME, FFT_SIZE = 16_000, 160, 320, 512
CLIP_SAMPLES = 30 * RATE
# What `_mels` takes for granted.
SOUND_SETTINGS = {
    "sampling_rate": RATE,
    "frame_length": FRAME,
    "hop_length": HOP,
    "fft_length": FFT_SIZE,
    "min_frequency": 0,
    "max_frequency": RATE / 2,
    "mel_floor": 0.001,
    "preemphasis": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


@dataclass(frozen=True)
class Sizing:
    """Scales a picture, up or down, to fill a number of tokens."""

    vision: VisionConfig
    tokens: int
    resample: Pillow.Resampling
    normalization: Normalization

    @classmethod
    def read(cls, vision: VisionConfig, stored: Mapping[str, Any], tokens: object) -> "Sizing":
        if tokens not in BUDGETS or not isinstance(tokens, int):
            raise ValueError(f"max_soft_tokens must be one of {BUDGETS}, not {tokens!r:.40}")
        plain = Normalization.read({"image_mean": 0, "image_std": 1, **stored})
        # The tower takes the processor's values from 0..1 to -1..1.
        mean = tuple(mean + std / 2 for mean, std in zip(plain.mean, plain.std, strict=True))
        centred = Normalization(mean, tuple(std / 2 for std in plain.std))
        resample = Pillow.Resampling(stored.get("resample", Pillow.Resampling.BICUBIC))
        return cls(vision, tokens, resample, centred)

    def span(self, picture: Pillow.Image, item: Image | Video) -> Span:
        patch, merge = self.vision.patch_size, self.vision.merge
        unit, tokens = patch * merge, self.tokens
        tokens = BUDGETS[0] if getattr(item, "detail", None) == "low" else tokens
        tokens = max(1, min(tokens, item.max_pixels // unit**2)) if item.max_pixels else tokens
        factor = math.sqrt(tokens * unit**2 / math.prod(picture.size))
        # A sliver's short side cannot shrink below one token, so its long side must.
        counts = (math.floor(factor * side / unit) for side in picture.size)
        width, height = (min(max(count, 1), tokens) * unit for count in counts)
        pixels = Pixels(
            np.array(resized(picture, (width, height), self.resample)), self.normalization
        )
        return Canvas([pixels], patch, merge).span(item.modality)


class GemmaProcessor(Processor):
    def __init__(
        self,
        checkpoint: Checkpoint,
        vision: VisionConfig | None,
        audio: AudioConfig | None,
        sees_both_ways: bool,
        options: Mapping[str, Any],
    ) -> None:
        kinds = [("image", 258_880, vision), ("video", 258_884, vision), ("audio", 258_881, audio)]
        self.placeholders = {
            kind: Placeholder(f"<|{kind}|>", checkpoint.config.get(f"{kind}_token_id", token_id))
            for kind, token_id, tower in kinds
            if tower
        }
        self._sees_both_ways = sees_both_ways
        if vision:
            image, video = (processor_settings(checkpoint, kind) for kind in ("image", "video"))
            tokens = options.get("max_soft_tokens", image.get("max_soft_tokens", 280))
            self._image = Sizing.read(vision, image, tokens)
            # Without settings of its own, a video is given those of pictures.
            stated = video.get("max_soft_tokens", 70) if "num_frames" in video else 70
            per_frame = options.get("max_soft_tokens_per_frame", stated)
            self._video = Sizing.read(vision, video, per_frame)
            self._frames = int(positive({**video, **options}, "num_frames", 32))
            self.longest_picture = max(self._image.tokens, self._video.tokens)
        if audio:
            stored = section(checkpoint.read_json("processor_config.json"), "feature_extractor")
            for name, value in SOUND_SETTINGS.items():
                if stored.get(name, value) != value:
                    raise ValueError(f"the feature extractor's {name} must be {value}")
            self._filters = htk_filters(RATE, FFT_SIZE, audio.channels[0])

    def expand(self, item: Media) -> Iterator[str | Span]:
        if isinstance(item, Audio):
            yield from self._expand_sound(item)
        elif isinstance(item, Video):
            yield from self._expand_video(item)
        else:
            assert isinstance(item, Image)
            yield from self._wrapped(self._image.span(load_image(item), item))

    def _wrapped(self, span: Span) -> list[str | Span]:
        return ["<|image>", replace(span, is_two_way=self._sees_both_ways), "<image|>"]

    def _expand_video(self, item: Video) -> Iterator[str | Span]:
        with open_video(item) as clip:
            total = len(clip.times)
            wanted = int(clip.duration * item.fps + 1e-6) if item.fps else self._frames
            count = max(1, min(wanted, item.max_frames or wanted, total))
            indices = nearest_frames(clip, np.arange(count) * total // count)
            for number, frame in enumerate(clip.frames(indices)):
                minutes, seconds = divmod(int(frame.time + 1e-6), 60)
                yield f"{' ' if number else ''}{minutes:02}:{seconds:02} "
                yield from self._wrapped(self._video.span(frame.image, item))

    def _expand_sound(self, item: Audio) -> Iterator[str | Span]:
        """Each 30 seconds are a clip of their own. The reference drops all but the first."""
        for samples in _clips(stream_audio(item, RATE)):
            mels = self._mels(samples)
            span = Span("audio", digest_of(mels), -(-len(mels) // 4), mels)
            yield from ("<|audio>", span, "<audio|>")

    def _mels(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """The log-mel spectrogram, `[frames, mels]`. As in the reference, a frame counts only if
        another sample follows it. Sound too short for one frame is padded."""
        padded = np.pad(samples, (FRAME // 2, max(0, FRAME // 2 + 1 - len(samples))))
        frames = sliding_window_view(padded[:-1], FRAME)[::HOP] * np.hanning(FRAME + 1)[:-1]
        magnitudes = np.abs(np.fft.rfft(frames, FFT_SIZE))
        # einsum stays on this thread, where a matrix product would start BLAS's own.
        return np.log(np.einsum("tf,mf->tm", magnitudes, self._filters) + 0.001).astype(np.float32)


def _clips(chunks: Iterable[NDArray[np.float32]]) -> Iterator[NDArray[np.float32]]:
    held: list[NDArray[np.float32]] = []
    count = 0
    for chunk in chunks:
        held.append(chunk)
        count += len(chunk)
        while count > CLIP_SAMPLES:
            clip, rest = np.split(np.concatenate(held), [CLIP_SAMPLES])
            held, count = [rest], len(rest)
            yield clip
    yield np.concatenate(held)
