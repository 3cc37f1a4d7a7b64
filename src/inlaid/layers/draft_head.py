"""A draft head: the extra layer with which a checkpoint predicts two tokens ahead (MTP)."""

from inlaid.layers.decoder import Batch, DecoderConfig, Layer
from inlaid.ops import Buffer, Cache
from inlaid.weights import Weights


class DraftHead:
    """From the decoder's state at a token, and the embedding of the next, it gives a row for the
    decoder's own head: the logits of the token after those two."""

    def __init__(self, weights: Weights, config: DecoderConfig, layer: Layer) -> None:
        """`layer` has full attention, with keys and values of its own."""
        width, eps = config.width, config.eps
        self.embedding_norm = weights.rms_norm("pre_fc_norm_embedding", width, eps)
        self.state_norm = weights.rms_norm("pre_fc_norm_hidden", width, eps)
        self.join = weights.sensitive().linear({"fc": width}, 2 * width)
        self.layer = layer
        self.norm = weights.rms_norm("norm", width, eps)

    def __call__(self, states: Buffer, batch: Batch, cache: Cache) -> Buffer:
        """The rows of `batch.outputs`, before `norm`. `batch.rows` are the embeddings."""
        ops = batch.ops
        halves = ops.norm(batch.rows, self.embedding_norm), ops.norm(states, self.state_norm)
        joined = ops.linear(ops.concatenate(halves, dim=1), self.join)
        return self.layer.conclude(joined, batch, cache)
