"""How transformers reads a checkpoint and prepares a prompt. A family overrides what differs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import transformers
from torch import Tensor

from inlaid.media import Audio, Image, Media, Video, load_audio, load_image, open_video
from inlaid.prompt import Span
from inlaid.verify.cases import Case
from inlaid.verify.frames import sampled
from inlaid.weights import Checkpoint

Inputs = dict[str, Any]  # The keywords of the model's `forward`.

hf: Any = transformers  # Its classes are looked up lazily, and are typed only in part.
SMALL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)


class Adapter:
    """Drives transformers for one family. This base class serves models that take only text."""

    model_class: Any = hf.AutoModelForCausalLM
    renamed: ClassVar[Mapping[str, str]] = {}  # Renamings of stored tensors, for `key_mapping`.
    unused: ClassVar[str] = "(?!)"  # Matches tensors that transformers wants but never reads.
    named_tokens: ClassVar[Mapping[str, str]] = {}  # Tokens that the processor looks up by name.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.folder: Path = checkpoint.require("config.json").parent
        for name in SMALL_FILES:  # A Hub model's folder holds only what has been asked for.
            checkpoint.find(name)
        self.tokenizer = self._read_tokenizer()
        self.config = self.read_config(checkpoint.read_json("config.json"))
        ids = (getattr(self.config, f"{m}_token_id", None) for m in ("image", "video", "audio"))
        self.placeholder_ids: set[int] = {token for token in ids if token is not None}

    def read_config(self, stored: dict[str, Any]) -> Any:
        stored.pop("auto_map", None)
        return hf.AutoConfig.for_model(**stored)

    def scaled(self, logits: Tensor) -> Tensor:
        """Applies any scale of the logits that the config states and transformers ignores."""
        return logits

    def inputs(self, case: Case) -> Inputs:
        text, framed = self.render(case), not self.tokenizer.chat_template
        ids = self.tokenizer(text, add_special_tokens=framed, return_tensors="pt")["input_ids"]
        return {"input_ids": ids}

    def render(self, case: Case) -> str:
        return self.as_turn(case.question) if self.tokenizer.chat_template else case.question

    def as_turn(self, content: object) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )

    def token_ids(self, inputs: Inputs) -> list[int]:
        return inputs["input_ids"][0].tolist()

    def values(self, modality: str, spans: Sequence[Span], inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The encoder's input in Inlaid and in transformers, in the same layout."""
        raise NotImplementedError

    def _read_tokenizer(self) -> Any:
        # AutoTokenizer would rebuild some tokenizers after their class, against their own file.
        is_fast = self.checkpoint.find("tokenizer.json")
        if not is_fast:
            self.checkpoint.require("tokenizer.model")
        kind = hf.PreTrainedTokenizerFast if is_fast else hf.SentencePieceBackend
        tokenizer = kind.from_pretrained(self.folder, trust_remote_code=False, **self.named_tokens)
        if not self.checkpoint.find("chat_template.jinja"):  # The processor's comes first.
            stored = self.checkpoint.read_json("chat_template.json")
            tokenizer.chat_template = stored.get("chat_template", tokenizer.chat_template)
        return tokenizer


class MediaAdapter(Adapter):
    model_class = hf.AutoModelForImageTextToText
    repeats_frames: ClassVar[bool] = False  # If two of the times sampled fall on one frame.
    processor: Any

    def inputs(self, case: Case) -> Inputs:
        if case.item is None:
            return super().inputs(case)
        media = self._decoded(case.item)
        return self.process(case.item, media | {"text": [self.render(case)]})

    def render(self, case: Case) -> str:
        modalities = [case.item.modality] if case.item else []
        if not self.tokenizer.chat_template:
            return (
                "".join(getattr(self.processor, f"{m}_token") for m in modalities) + case.question
            )
        return self.as_turn([*map(self.part, modalities), {"type": "text", "text": case.question}])

    def part(self, modality: str) -> dict[str, Any]:
        return {"type": modality}

    def process(self, item: Media, keywords: dict[str, Any]) -> Inputs:
        """Runs the processor. A family adds keywords for the item's `detail` and `max_pixels`."""
        framed = not self.tokenizer.chat_template
        return dict(self.processor(**keywords, add_special_tokens=framed, return_tensors="pt"))

    def choose_frames(self, item: Video, metadata: Any) -> Sequence[int]:
        raise NotImplementedError

    def settings(self, kind: str) -> dict[str, Any]:
        """The settings of the `image` or `video` processor, as transformers finds them."""
        owner = hf.ImageProcessingMixin if kind == "image" else hf.BaseVideoProcessor
        try:
            return getattr(owner, f"get_{kind}_processor_dict")(self.folder)[0]
        except OSError:
            return {}

    def _decoded(self, item: Media) -> dict[str, Any]:
        if isinstance(item, Image):
            return {"images": [load_image(item)]}
        if isinstance(item, Audio):
            rate = self.processor.feature_extractor.sampling_rate
            return {"audio": [load_audio(item, rate)], "sampling_rate": rate}
        assert isinstance(item, Video)
        with open_video(item) as clip:
            return sampled(clip, lambda facts: self.choose_frames(item, facts), self.repeats_frames)


def area_limit(item: Media, low_detail: int) -> int | None:
    """The most pixels that an item allows, where `detail="low"` means `low_detail` of them."""
    is_low = getattr(item, "detail", None) == "low"
    limits = getattr(item, "max_pixels", None), low_detail if is_low else None
    return min(filter(None, limits), default=None)
