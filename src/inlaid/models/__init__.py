"""Model families: each one's config, tensor names, processor and encoders.

These names are imported at first use, so that the command line can read `defaults` at no cost.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inlaid.models.family import Embedding, Family, Pooling, Role
    from inlaid.models.jina.compiled import prepare as prepare_for_npu
    from inlaid.models.model import Encoder, EncoderModel, Model
    from inlaid.models.registry import BUILT_IN, GROUP, family_of, identify, model_types
    from inlaid.models.whisper.languages import NAMES as LANGUAGE_NAMES

__all__ = [
    "BUILT_IN",
    "GROUP",
    "LANGUAGE_NAMES",
    "Embedding",
    "Encoder",
    "EncoderModel",
    "Family",
    "Model",
    "Pooling",
    "Role",
    "family_of",
    "identify",
    "model_types",
    "prepare_for_npu",
]

_LAZY = {
    **{name: f"family:{name}" for name in ("Embedding", "Family", "Pooling", "Role")},
    **{name: f"model:{name}" for name in ("Encoder", "EncoderModel", "Model")},
    "LANGUAGE_NAMES": "whisper.languages:NAMES",
    "prepare_for_npu": "jina.compiled:prepare",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_LAZY.get(name, f'registry:{name}')}")
