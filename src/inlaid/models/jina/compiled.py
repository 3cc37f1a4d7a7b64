"""Jina's models as AXERA packages: the same prompts, but encoders and layers that run on an NPU."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from inlaid import notices
from inlaid.errors import CheckpointError, InputError
from inlaid.layers.decoder import BareDecoder, Batch, DecoderConfig
from inlaid.layers.encoder import Encoding
from inlaid.media import Media
from inlaid.models.family import Family, Role
from inlaid.models.grid import Canvas
from inlaid.models.jina.embedding import ForTask, JinaEmbedding
from inlaid.models.jina.processor import JinaProcessor
from inlaid.models.jina.sound import SPECTRUM_BYTES, Sound, SoundConfig
from inlaid.models.model import Model
from inlaid.models.qwen3_vl.tower import TowerConfig
from inlaid.models.whisper.trunk import HOP
from inlaid.npu import Package, PackageFiles
from inlaid.npu.decoder import MAX_TOKENS
from inlaid.npu.encoders import ARRAYS
from inlaid.npu.layout import PackageLayout
from inlaid.npu.session import Array
from inlaid.ops import Buffer, Ops, Precision
from inlaid.prompt import ChatTemplate, ExpansionCache, Part, Prompt, PromptBuilder, Tokenizer
from inlaid.weights import Checkpoint, Weights

# A package's config may be its runtime's alone. Then the tokenizer knows these.
TOKENS = {
    "image_token_index": "<image>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "audio_token_id": "<|audio_pad|>",
}


class CompiledJina(Family):
    """The family of NPU packages. Nothing runs on the NPU before `load`."""

    precisions: ClassVar[Mapping[str, Precision]] = {}  # They were settled when it was compiled.
    option_names = ("picture_size", "audio_seconds", "max_frames")
    checkpoint_class = PackageFiles
    is_compiled = True
    processor: "FittingProcessor"

    def __init__(self, checkpoint: PackageFiles, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self._layout = layout = PackageLayout(checkpoint.folder, None)
        self.processor = FittingProcessor(checkpoint, Tokenizer(checkpoint), processor_options)
        self.embedding = JinaEmbedding(checkpoint.config, self.processor, ())
        self.text = DecoderConfig(
            vocab_size=layout.required("tokens_embed_num", "vocab_size"),
            context=MAX_TOKENS,
            width=layout.required("tokens_embed_size", "hidden_size"),
            mlp_width=0,
            attention=(),
            positional=lambda positions: (),
            eps=0,
            causal=False,  # Under either mask, the package takes each prompt whole.
        )

    def build(self, weights: Weights) -> Model:
        encoder = CompiledEncoder(self.processor, self.text.width, weights.ops)
        return Model(BareDecoder(weights.ops, self.text), dict.fromkeys(ARRAYS, encoder))

    def load(self, ops: Ops) -> Model:
        package = Package(self._layout.folder)
        try:
            if package.width != self.text.width:
                raise self._layout.fault(
                    f"has layers {package.width} wide, but its config says {self.text.width}"
                )
            self.processor.package = package
            self.embedding = CompiledEmbedding(self.processor)
        except BaseException:
            package.close()
            raise
        encoder = CompiledEncoder(self.processor, package.width, ops)
        adapted = {task: CompiledDecoder(ops, self.text, package, task) for task in package.tasks}
        decoder = CompiledDecoder(ops, self.text, package, None)
        return Model(decoder, dict.fromkeys(ARRAYS, encoder), adapted, release=package.close)


class FittingProcessor(JinaProcessor):
    """Fits media to the shapes that the package's encoders were compiled for."""

    package: Package  # Once it is open.

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, options: Mapping[str, Any]
    ) -> None:
        known = {key: found for key, token in TOKENS.items() if (found := tokenizer.id_of(token))}
        if "audio_token_id" not in known:
            raise CheckpointError(
                f"the tokenizer of {checkpoint.name!r} is not that of jina-embeddings-v5-omni, "
                "the only model whose packages are supported"
            )
        checkpoint = copy(checkpoint)
        config: dict[str, Any] = known | checkpoint.config
        checkpoint.config = config
        super().__init__(checkpoint, TowerConfig.read(config.get("vision_config") or {}), options)
        self._bins = SoundConfig.read(config.get("audio_config") or {}).trunk.bins

    def picture_size(self) -> int:
        return super().picture_size() or self._largest_side

    def sound_lengths(self) -> Sequence[int]:
        return super().sound_lengths() or self._sound_lengths

    def encoder_input(self, payload: Canvas | Sound) -> tuple[str, Array]:
        """The kind of encoder that takes a span, and its input."""
        if isinstance(payload, Sound):
            return "audio", payload.spectrogram(self._bins).T[None]
        return "image", self._tower.joined_frames(payload.patchify())

    @cached_property
    def _largest_side(self) -> int:
        sides = [math.isqrt(n) for n in self._sizes("image", -2) if math.isqrt(n) ** 2 == n]
        if not sides:
            raise InputError("the package has no encoder for square pictures of a fixed size")
        return max(sides) * self._tower.patch_size

    @cached_property
    def _sound_lengths(self) -> list[int]:
        if not (frames := self._sizes("audio", -1)):
            raise InputError("the package has no encoder for sound of a fixed length")
        return sorted(HOP * count for count in frames)

    def _sizes(self, modality: str, axis: int) -> list[int]:
        encoders = self.package.input_shapes(modality)
        shapes = [own.get(ARRAYS[modality]) or next(iter(own.values())) for own in encoders]
        return [shape[axis] for shape in shapes if len(shape) > 1 and shape[axis] > 0]


class CompiledEmbedding(JinaEmbedding):
    def __init__(self, processor: FittingProcessor) -> None:
        self._package = package = processor.package
        super().__init__(package.checkpoint.config, processor, package.tasks)

    def prompt(
        self, prompts: PromptBuilder, parts: Sequence[Part], task: str | None, role: Role | None
    ) -> Prompt:
        prompt = super().prompt(prompts, parts, task, role)
        self._package.check_length(len(prompt.token_ids))
        modalities = {span.modality for span in prompt.spans}
        for reason in self._package.approximations(prompt.token_ids, modalities):
            notices.warn(f"the vector is approximate: {reason}")
        return prompt


@dataclass(frozen=True)
class CompiledEncoder:
    processor: FittingProcessor
    width: int
    ops: Ops

    def working_bytes(self, tokens: int) -> int:
        return 4 * tokens * self.width + SPECTRUM_BYTES

    def __call__(self, given: ForTask | Canvas | Sound) -> Encoding:
        task, payload = (given.task, given.payload) if isinstance(given, ForTask) else (None, given)
        modality, array = self.processor.encoder_input(payload)
        yield
        rows = self.processor.package.encode(modality, {ARRAYS[modality]: array}, task).rows
        kept = rows[: payload.tokens] if isinstance(payload, Sound) else rows
        return self.ops.upload(kept)


class CompiledDecoder(BareDecoder):
    def __init__(self, ops: Ops, config: DecoderConfig, package: Package, task: str | None) -> None:
        super().__init__(ops, config)
        self._package, self._task = package, task

    def embed(self, token_ids: Buffer) -> Buffer:
        return self.ops.upload(self._package.look_up(self.ops.download(token_ids).tolist()))

    def states(self, batch: Batch) -> Buffer:
        """Each prompt's pooled row. Prompts come whole, so each output marks the end of one."""
        assert batch.outputs is not None
        ends = self.ops.download(batch.outputs) + 1
        prompts = np.split(self.ops.download(batch.rows), ends[:-1])
        vectors = [self._package.pooled(rows, self._task, batch.pause) for rows in prompts]
        return self.ops.upload(np.stack(vectors))


class Prepared(NamedTuple):
    token_ids: list[int]
    arrays: dict[str, Array]  # For `Package.encode`.
    places: range  # Of the encoder's rows in the prompt. Further rows are of padding.


def prepare(package: Package, item: Media, role: Role | None) -> Prepared:
    """An item's token ids and encoder input, for a caller that drives the package itself."""
    checkpoint, tokenizer = package.checkpoint, package.tokenizer
    processor = FittingProcessor(checkpoint, tokenizer, {})
    processor.package = package
    prompts = PromptBuilder(
        tokenizer,
        ChatTemplate(checkpoint, tokenizer, processor.placeholders, ()),
        processor,
        ExpansionCache(processor, 0),
        package.max_tokens,
        package.vocab_size,
        package.width,
        answers=False,
    )
    prompt = CompiledEmbedding(processor).for_any_task(prompts, [item], role)
    inputs = [processor.encoder_input(span.payload)[1] for span in prompt.spans]
    array = np.stack(inputs) if item.modality == "video" else inputs[0]
    places = range(prompt.spans[0].start, prompt.spans[-1].end)
    return Prepared(prompt.token_ids, {ARRAYS[item.modality]: array}, places)
