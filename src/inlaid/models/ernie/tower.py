"""From a still, or a pair of frames, to its rows in the prompt."""

from inlaid.layers.encoder import EncoderStack, Encoding
from inlaid.models.ernie.config import ErnieConfig
from inlaid.models.grid import Canvas
from inlaid.ops import Buffer
from inlaid.weights import Weights

SLICE_TOKENS = 256  # The resampler takes this many at a time, and then lets other work run.


class ResamplerMlp:
    """Mixes the features of neighbouring patches or frames, which stand side by side in a row."""

    def __init__(self, weights: Weights, inputs: int, width: int, eps: float) -> None:
        self.ops = weights.ops
        self.up = weights.linear({"0": width}, inputs, bias=True)
        self.down = weights.linear({"2": width}, width, bias=True)
        self.norm = weights.layer_norm("3", width, eps)

    def __call__(self, x: Buffer) -> Buffer:
        return self.ops.norm(self.ops.mlp(x, self.up, self.down, activation="gelu"), self.norm)


class Resampler:
    def __init__(self, weights: Weights, config: ErnieConfig) -> None:
        self.ops = weights.ops
        vision, text = config.vision, config.text
        width, eps = vision.encoder.width * vision.merge**2, vision.encoder.eps
        self.spatial = ResamplerMlp(weights.at("spatial_linear"), width, width, eps)
        self.temporal = (
            ResamplerMlp(weights.at("temporal_linear"), 2 * width, width, eps)
            if vision.frames > 1
            else None
        )
        self.projector = weights.linear({"mlp": text.width}, width, bias=True)
        self.norm = weights.rms_norm("after_norm", text.width, text.eps)

    def __call__(self, frames: list[Buffer]) -> Buffer:
        """Each frame is `[tokens, the features of a token's patches]`."""
        mixed = [self.spatial(frame) for frame in frames]
        x = mixed[0]
        if self.temporal:  # A still is paired with itself.
            x = self.temporal(self.ops.concatenate([x, mixed[-1]], dim=1))
        return self.ops.norm(self.ops.linear(x, self.projector), self.norm)


class Tower:
    def __init__(self, weights: Weights, config: ErnieConfig, most_tokens: int) -> None:
        self.ops = weights.ops
        self.config = vision = config.vision
        own, width = weights.at("vision_model"), vision.encoder.width
        self.patches = own.unquantized().linear(
            {"patch_embed.proj": width}, 3 * vision.patch_size**2
        )
        self.stack = EncoderStack(own.at("blocks"), vision.encoder)
        self.norm = own.layer_norm("ln", width, vision.encoder.eps)
        self.resampler = Resampler(weights.unquantized().at("model.resampler_model"), config)
        self.most_tokens = most_tokens

    def working_bytes(self, tokens: int) -> int:
        config = self.config
        patches = min(tokens, self.most_tokens) * config.merge**2  # Of one frame.
        held = config.frames * (self.patches.inputs + config.encoder.width)
        held += self.resampler.projector.outputs
        return self.stack.working_bytes(patches) + 4 * patches * held

    def __call__(self, canvas: Canvas) -> Encoding:
        ops, config = self.ops, self.config
        rotation = canvas.rotary_tables(ops, self.stack.heads.size, config.rotary_base)
        frames = []
        for patches in map(ops.upload, canvas.patchify()):  # Attention stays within a frame.
            x = yield from self.stack(ops.linear(patches, self.patches), [len(patches)], rotation)
            frames.append(ops.norm(x, self.norm).view(len(x) // config.merge**2, -1))
        rows = []
        for start in range(0, len(frames[0]), SLICE_TOKENS):
            rows.append(self.resampler([frame[start : start + SLICE_TOKENS] for frame in frames]))
            yield
        return ops.concatenate(rows)
