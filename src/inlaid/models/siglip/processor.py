"""Each part of an input becomes a span of one row, and their mean is its vector."""

import math
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image as Pillow

from inlaid.errors import CheckpointError, InputError
from inlaid.media import Image, Media, Video, load_image, open_video
from inlaid.models.family import Embedding, Role, processor_settings
from inlaid.models.pixels import Normalization, Pixels, digest_of_frames, resized
from inlaid.models.siglip.config import TextConfig
from inlaid.models.siglip.trunk import TrunkConfig
from inlaid.models.sizing import nearest_frames
from inlaid.prompt import Part, Placeholder, Processor, Prompt, PromptBuilder, Span, digest_of
from inlaid.weights import Checkpoint

OPTION_NAMES = ("resample", "image_mean", "image_std")
DEFAULT_FPS, DEFAULT_MAX_FRAMES, MAX_FRAMES = 1, 16, 1024
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True, eq=False)
class Frames:
    pixels: Sequence[Pixels]

    @property
    def nbytes(self) -> int:
        return sum(frame.nbytes for frame in self.pixels)


@dataclass(frozen=True)
class Caption:
    token_ids: list[int]
    pad_id: int

    def padded(self, length: int) -> list[int]:
        return self.token_ids + [self.pad_id] * (length - len(self.token_ids))


class FrameProcessor(Processor):
    """Squeezes each picture into the tower's square."""

    def __init__(
        self, checkpoint: Checkpoint, trunk: TrunkConfig, options: Mapping[str, Any]
    ) -> None:
        self.placeholders = {kind: Placeholder(f"<{kind}>", 0) for kind in ("image", "video")}
        settings = processor_settings(checkpoint, "image") | dict(options)
        self._side = trunk.image_size
        self._resample = Pillow.Resampling(settings.get("resample", Pillow.Resampling.BICUBIC))
        self._normalization = Normalization.read(settings)

    def expand(self, item: Media) -> Iterator[str | Span]:
        assert isinstance(item, Image | Video)
        pictures = _sampled(item) if isinstance(item, Video) else [load_image(item)]
        squares = (resized(picture, (self._side,) * 2, self._resample) for picture in pictures)
        pixels = [Pixels(np.array(square), self._normalization) for square in squares]
        yield Span(item.modality, digest_of_frames(pixels), 1, Frames(pixels))


def _sampled(item: Video) -> Iterator[Pillow.Image]:
    """The frame in the middle of each equal stretch, since a video often starts and ends black."""
    with open_video(item) as clip:
        total = len(clip.times)
        wanted = math.ceil(min(clip.duration * (item.fps or DEFAULT_FPS) - 1e-6, total))
        count = max(1, min(wanted, item.max_frames or DEFAULT_MAX_FRAMES))
        if count > MAX_FRAMES:
            raise InputError(
                f"{item!r} would give {count:,} frames; the limit is {MAX_FRAMES:,}, so lower "
                "fps or max_frames"
            )
        places = np.floor((np.arange(count) + 0.5) * total / count)
        yield from (frame.image for frame in clip.frames(nearest_frames(clip, places)))


class PartsEmbedding(Embedding):
    pooling = "mean"

    def __init__(self, checkpoint: Checkpoint, text: TextConfig, trunk: TrunkConfig) -> None:
        self._text = text
        self._patches = trunk.side**2
        # The reference does more to a text than its tokenizer.json tells.
        settings = checkpoint.read_json("tokenizer_config.json")
        self._drops_punctuation = settings.get("tokenizer_class") == "SiglipTokenizer"
        self._lowers = settings.get("do_lower_case", self._drops_punctuation)

    def prompt(
        self, prompts: PromptBuilder, parts: Sequence[Part], task: str | None, role: Role | None
    ) -> Prompt:
        token_ids = [0] * len(parts)
        prompts.finish(token_ids, [])  # Too many parts are refused before any is decoded.
        spans = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                caption = self._caption(prompts, part)
                span = Span("text", digest_of(np.array(caption.token_ids), "text"), 1, caption)
            else:
                (span,) = prompts.from_raw([0], [part]).spans
            spans.append(replace(span, start=index))
        return prompts.finish(token_ids, spans)

    def tokens(self, prompt: Prompt) -> int:
        return sum(
            len(part.token_ids) if isinstance(part, Caption) else self._patches * len(part.pixels)
            for part in (span.payload for span in prompt.spans)
        )

    def _caption(self, prompts: PromptBuilder, text: str) -> Caption:
        tokenizer, config = prompts.tokenizer, self._text
        text = text.lower() if self._lowers else text
        text = text.translate(NO_PUNCTUATION) if self._drops_punctuation else text
        token_ids = tokenizer.encode(tokenizer.escape(text), framed=True)
        if len(token_ids) > config.length:
            raise InputError(
                f"the text is too long: it has {len(token_ids):,} tokens, and this model reads "
                f"{config.length}; shorten it"
            )
        pad_id = tokenizer.id_of(tokenizer.named_tokens.get("pad_token", ""))
        if pad_id is None or max([pad_id, *token_ids]) >= config.vocab_size:
            raise CheckpointError("the model's tokenizer has no pad_token, or tokens that it lacks")
        return Caption(token_ids, pad_id)
