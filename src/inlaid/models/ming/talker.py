"""The talker's weights: a Qwen2, and two projections into its prompt."""

from typing import NamedTuple

import numpy as np

from inlaid.layers.decoder import Decoder, DecoderConfig
from inlaid.ops import Buffer
from inlaid.weights import Weights

END, TEXT_PAD = "<audio_eos>", "<text_pad>"
# Each weight's published shape after its first axis. A survey without the files assumes it.
PROJECTIONS = {"vp_head": (192, 1), "thinker_to_talker_proj": (2048,)}


class Projection(NamedTuple):
    """A linear layer that stays unpacked, for the caller's thread, where no op may run."""

    weight: Buffer
    bias: Buffer

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]


class Talker(Decoder):
    def __init__(self, weights: Weights, config: DecoderConfig, text_pad_id: int) -> None:
        if config.tied_head:  # Either of the two may be the one that was stored.
            weights.tie("model.embed_tokens.weight", "lm_head.weight")
        super().__init__(weights, config)
        self.speaker, self.thinker = (_projection(weights, n, config.width) for n in PROJECTIONS)
        self._text_pad = self.ops.upload(np.array([text_pad_id], np.int64))

    def embed(self, token_ids: Buffer) -> Buffer:
        """The sum of two tracks: the id's embedding for speech, and the pad's for text."""
        return self.ops.add(super().embed(token_ids), super().embed(self._text_pad))


def _projection(weights: Weights, name: str, width: int) -> Projection | None:
    inputs, *kernel = PROJECTIONS[name]
    if weights.stored:
        if not weights.has(f"{name}.weight"):
            return None
        inputs = weights.size(f"{name}.weight", 1)
    own = weights.at(name)
    return Projection(own.tensor("weight", width, inputs, *kernel), own.tensor("bias", width))
