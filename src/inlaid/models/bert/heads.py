"""The small layers that follow pooling: a reranker's classifier, or `Dense` stages."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inlaid.models.stages import require_among, stages_of
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.tensors import read_header

Floats = NDArray[np.float32]


class Dense(NamedTuple):
    weight: Floats
    bias: Floats
    has_tanh: bool

    def __call__(self, x: Floats) -> Floats:
        # Not a matrix product, whose sums would vary with the batch.
        y = np.einsum("ri,oi->ro", x, self.weight) + self.bias
        return np.tanh(y) if self.has_tanh else y


def classifier(weights: Weights, width: int) -> list[Dense]:
    return [
        Dense(weights.array(f"{name}.weight", n, width), weights.array(f"{name}.bias", n), has_tanh)
        for name, n, has_tanh in (("pooler.dense", width, True), ("classifier", 1, False))
    ]


def dense_stages(checkpoint: Checkpoint, width: int) -> list[Dense]:
    stages, layers = stages_of(checkpoint), []
    require_among(dict(stages), "Transformer", "Pooling", "Dense", "Normalize")
    if "Normalize" in dict(stages[:-1]):
        raise ValueError("only its last stage may be Normalize")
    for folder in (folder for kind, folder in stages if kind == "Dense"):
        settings = checkpoint.read_json(f"{folder}/config.json")
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in ("Tanh", "Identity"):
            raise ValueError(f"{folder} has the activation {activation}, which is not supported")
        tensors = read_header(checkpoint.require(f"{folder}/model.safetensors"))
        stored = {tensor.name: tensor.read().astype(np.float32) for tensor in tensors}
        weight = stored["linear.weight"]
        if weight.shape[1:] != (width,):
            raise ValueError(f"{folder} does not take {width} inputs")
        bias = stored.get("linear.bias", np.zeros(width := len(weight), np.float32))
        layers.append(Dense(weight, bias, activation == "Tanh"))
    return layers
