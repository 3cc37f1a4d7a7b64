"""Pictures and sound as runs of placeholders. The template supplies the markers around them."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from inlaid.errors import InputError
from inlaid.media import Audio, Image, Media, load_image, stream_audio
from inlaid.models.inkling.config import InklingConfig
from inlaid.models.inkling.patches import Patching
from inlaid.models.inkling.sound import Dmel
from inlaid.models.inkling.towers import PATCHES_AT_ONCE
from inlaid.prompt import Placeholder, Processor, Span, digest_of
from inlaid.weights import Checkpoint

IMAGE_OPTIONS, AUDIO_OPTIONS = ([field.name for field in fields(c)] for c in (Patching, Dmel))
OPTION_NAMES = (*IMAGE_OPTIONS, *AUDIO_OPTIONS)
LOW_DETAIL_PIXELS = 512 * 512


class InklingProcessor(Processor):
    def __init__(
        self, checkpoint: Checkpoint, config: InklingConfig, options: Mapping[str, Any]
    ) -> None:
        named = checkpoint.read_json("tokenizer_config.json")
        self.placeholders = {
            modality: Placeholder(
                named.get(f"{modality}_token", f"<|unused_{token_id}|>"),
                checkpoint.config.get(f"{modality}_token_id", token_id),
            )
            for modality, token_id, tower in [
                ("image", 200_054, config.vision),
                ("audio", 200_053, config.audio),
            ]
            if tower
        }
        # The towers' shapes fix these settings, so an option may only repeat them.
        fixed = {"patch_size": config.vision.patch_size} if config.vision else {}
        fixed |= {"n_mels": config.audio.mels} if config.audio else {}
        levels = config.audio.levels if config.audio else Dmel.num_dmel_bins
        settings = {"num_dmel_bins": min(levels, Dmel.num_dmel_bins), **fixed, **options}
        self._patching = Patching(**{n: settings[n] for n in IMAGE_OPTIONS if n in settings})
        self._dmel = Dmel(**{n: settings[n] for n in AUDIO_OPTIONS if n in settings})
        for name, value in fixed.items():
            if settings[name] != value:
                raise InputError(f"{name} must be {value}, which this model was built for")
        if config.audio and self._dmel.num_dmel_bins > levels:
            raise InputError(f"num_dmel_bins may be {levels} at most in this model")

    def expand(self, item: Media) -> Iterator[str | Span]:
        blocks: Iterator[Any]
        if isinstance(item, Image):
            limits = [item.max_pixels, LOW_DETAIL_PIXELS if item.detail == "low" else None]
            picture = self._patching.rescaled(
                load_image(item), min(filter(None, limits), default=None)
            )
            blocks = self._patching.bands(picture, PATCHES_AT_ONCE)
        else:
            assert isinstance(item, Audio)
            blocks = self._dmel.blocks(stream_audio(item, self._dmel.sample_rate))
        for block in blocks:
            yield Span(item.modality, digest_of(block), len(block), block)
