"""The talker of Ming-Lite-Omni 1.5: text to speech codes, and those to sound."""

from collections.abc import Mapping
from typing import Any, ClassVar

from inlaid.errors import CheckpointError
from inlaid.models.family import Family
from inlaid.models.llama import decoder_config
from inlaid.models.ming import codes, settings
from inlaid.models.ming.talker import END, PROJECTIONS, TEXT_PAD, Talker
from inlaid.models.model import Model
from inlaid.ops import Precision, has_torch, require_torch
from inlaid.prompt import Tokenizer
from inlaid.weights import Checkpoint, Weights

# The authors' code takes Qwen's own size of vocabulary to mean the talker's.
QWEN_VOCABULARY = 151_936
PUBLISHED = {"vocab_size": 184_445, "audio_vocab_size": 32_768}
SPEECH_FILES = (
    settings.FLOW_FILE,
    settings.HIFT_FILE,
    settings.FILE,
    codes.TOKENIZER_FILE,
    codes.MAPPING_FILE,
)
FIRST_VERSION_FILES = ("audio_detokenizer.yaml", "flow.pt")


class MingTalker(Family):
    # Nobody has heard what quantizing does to the flow.
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "vocoder": "bf16"}
    stop_strings = (END,)
    abilities = ("generate", "speak")

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        _refuse_other_versions(checkpoint)
        self._checkpoint = checkpoint
        self._stated = stated = dict(checkpoint.config)
        if stated.get("vocab_size") in (QWEN_VOCABULARY, PUBLISHED["vocab_size"]):
            stated |= PUBLISHED
        self.config = decoder_config(stated, "qwen2")
        if (pad := stated.get("text_pad_id")) is None:
            pad = Tokenizer(checkpoint).id_of(TEXT_PAD)
        if type(pad) is not int or not 0 <= pad < self.config.vocab_size:
            raise ValueError(f"text_pad_id must be the id of the token {TEXT_PAD}")
        self._text_pad = pad
        self.missing = [name for name in SPEECH_FILES if not checkpoint.has(name)]

    @property
    def uses_torch(self) -> bool:
        """The vocoder computes with torch. Without it, the talker can still generate."""
        return has_torch() and not self.missing

    def rename(self, name: str) -> str | None:
        name = name.removeprefix("talker.")
        if name.startswith("model."):
            return super().rename(name.removeprefix("model."))
        return name if name.partition(".")[0] in PROJECTIONS else None

    def build(self, weights: Weights) -> Model:
        talker = Talker(weights.part("decoder"), self.config, self._text_pad)
        if talker.speaker is None:
            self.missing = [*dict.fromkeys([*self.missing, "vp_head tensors"])]
        if self.missing:
            return Model(talker)
        if not has_torch():
            return Model(talker, speaker=_NeedsTorch())
        from inlaid.models.ming.synthesizer import MingSynthesizer
        from inlaid.models.ming.vocoder import VocoderFiles

        files, own = VocoderFiles(self._checkpoint), weights.part("vocoder")
        outline, nbytes = files.survey(own.ops, own.precision)
        own.manifest.nbytes += nbytes
        sound = files.load(own.ops, own.precision) if own.reader else outline
        book = codes.CodeBook(self._checkpoint)
        speech_ids = self._stated.get("audio_vocab_size") or book.size
        first = self._stated.get("text_vocab_size") or self.config.vocab_size - speech_ids
        if not 0 < first <= self.config.vocab_size - book.size:
            raise ValueError(f"its vocabulary has no room for {book.size} ids of speech")
        return Model(talker, speaker=MingSynthesizer(talker, book, first, sound))


class _NeedsTorch:
    def working_bytes(self) -> int:
        return 0

    def __call__(self, *request: object) -> list[Any]:
        require_torch("this model's vocoder")
        return []


def _refuse_other_versions(checkpoint: Checkpoint) -> None:
    if "BailingTalker2" in (checkpoint.config.get("architectures") or ()):
        found = "a BailingTalker2"
    elif any(map(checkpoint.has, FIRST_VERSION_FILES)) and not (
        checkpoint.has(settings.FILE) or checkpoint.has(settings.FLOW_FILE)
    ):
        found = "the talker of Ming-Lite-Omni 1.0"
    else:
        return
    raise CheckpointError(
        f"model {checkpoint.name!r} is {found}, which is not supported; "
        "use inclusionAI/Ming-Lite-Omni-1.5"
    )
