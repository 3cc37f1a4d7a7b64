"""Activation functions, by the names that configs give them."""

from inlaid.ops import Activation

_BY_NAME: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def activation_named(name: str) -> Activation:
    if name not in _BY_NAME:
        raise ValueError(f"the activation {name!r} is not supported")
    return _BY_NAME[name]
