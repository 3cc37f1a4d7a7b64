"""What a family builds from a checkpoint's weights: a decoder with encoders, or encoders alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from inlaid.layers.decoder import BareDecoder
from inlaid.layers.encoder import Encoding
from inlaid.layers.state import StateTotals
from inlaid.ops import Buffer, Ops

if TYPE_CHECKING:
    from inlaid.models.family import Synthesizer


class Encoder(Protocol):
    def working_bytes(self, tokens: int, /) -> int:
        """The working memory for the largest span of at most `tokens` that the processor makes."""

    def __call__(self, payload: Any, /) -> Encoding:
        """A span's rows, `[length, width]`. Each further `width` of columns is added to the
        output of one more decoder layer."""


class ModelSpec(NamedTuple):
    """The sizes that prompts, the scheduler and the memory plan need of any model."""

    width: int
    context: int
    vocab_size: int
    choices: int  # How many tokens it can produce; 0 if it makes only vectors.
    causal: bool  # If not, each prompt must run whole, in one step.
    state: StateTotals
    two_way_tokens: int = 0


@dataclass(frozen=True)
class Model:
    """A decoder, and the encoders whose rows are inlaid in its prompts."""

    decoder: BareDecoder
    encoders: Mapping[str, Encoder] = field(default_factory=dict)  # By modality.
    # Decoders of the same shape with other weights, by `Prompt.adapter`.
    adapted: Mapping[str, BareDecoder] = field(default_factory=dict)
    speaker: "Synthesizer | None" = None
    release: Callable[[], None] = lambda: None  # Frees what is not Python's, as the engine closes.

    @property
    def ops(self) -> Ops:
        return self.decoder.ops

    @property
    def spec(self) -> ModelSpec:
        decoder, config = self.decoder, self.decoder.config
        sizes = config.width, config.context, config.vocab_size, decoder.choices
        return ModelSpec(*sizes, config.causal, decoder.state_totals, config.two_way_tokens)

    def decoder_for(self, adapter: str) -> BareDecoder:
        return self.adapted.get(adapter, self.decoder)

    def embed_generated(self, rows: Buffer) -> Buffer:
        """What the decoder is fed for tokens that it generated, given their embeddings."""
        return rows


@dataclass(frozen=True)
class EncoderModel:
    """Encoders without a decoder. A prompt is all spans, whose rows are pooled into a vector."""

    ops: Ops
    encoders: Mapping[str, Encoder]  # By modality.
    width: int
    most_rows: int  # In one prompt.

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.width, self.most_rows, 1, 0, False, StateTotals())
