"""A quantized checkpoint's tensors, by their names and shapes from before quantization."""

import re
from collections.abc import Iterator

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.coded import Array, Coded
from inlaid.weights.quantized.scheme import Parts, Scheme
from inlaid.weights.tensors import Stored, TensorFiles, Tensors

# Scales for activations, keys and values, which are not kept in the checkpoint's format here.
UNUSED = re.compile(
    r"\.((activation|input|output|kv|[kqv]|prob)_(scale|zero_point)"
    r"|input_global_scale|input_scale_ub|input_amax|original_shape)$"
)


class QuantizedFiles(Tensors):
    def __init__(self, checkpoint: Checkpoint, scheme: Scheme) -> None:
        self._files = TensorFiles(checkpoint)
        parts = Parts(self._files)
        parts.left = {name: x for name, x in parts.left.items() if not UNUSED.search(name)}
        try:
            self._sources = dict(scheme.assemble(parts))
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"the tensors of model {checkpoint.name!r} do not fit its quantization: "
                + one_line(error)
            ) from None
        self.tensors = list(parts.left.values())
        self.tensors += [Stored(name, x.shape, "F32") for name, x in self._sources.items()]

    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Array]:
        if source := self._sources.get(tensor.name):
            return source.read(first, end)
        return self._files.blocks(tensor, first, end)

    def coded(self, tensor: Stored) -> Coded | None:
        source = self._sources.get(tensor.name)
        return source.coded if source else None

    def mapped(self, tensor: Stored) -> Array:
        return (
            super().mapped(tensor) if tensor.name in self._sources else self._files.mapped(tensor)
        )

    def is_filler(self, tensor: Stored) -> bool:
        """GPTQ gives every layer a bias, of zeros if it had none."""
        layer, _, kind = tensor.name.rpartition(".")
        is_bias = kind == "bias" and f"{layer}.weight" in self._sources
        return is_bias and not self._files.read(tensor).any()
