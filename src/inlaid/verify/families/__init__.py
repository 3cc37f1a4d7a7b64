"""Each family's adapter, found by the `model_type` of a config."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from inlaid.errors import CheckpointError
from inlaid.weights import Checkpoint

if TYPE_CHECKING:
    from inlaid.verify.adapter import Adapter

ADAPTERS = {
    "aria": "families.aria:Aria",
    "ernie4_5_moe_vl": "families.ernie:BaidusErnie",
    "ernie4_5_vl_moe": "families.ernie:Ernie",
    "gemma4": "families.gemma4:Gemma4",
    "gemma4_text": "adapter:Adapter",
    "granitemoe": "adapter:Adapter",
    "idefics3": "families.smolvlm:Idefics3",
    "inkling_mm_model": "families.inkling:Inkling",
    "llama": "adapter:Adapter",
    "qwen2": "adapter:Adapter",
    "qwen3": "adapter:Adapter",
    "qwen3_5": "families.qwen3_vl:Qwen3Vl",
    "qwen3_5_moe": "families.qwen3_vl:Qwen3Vl",
    "qwen3_5_moe_text": "adapter:Adapter",
    "qwen3_5_text": "adapter:Adapter",
    "qwen3_moe": "adapter:Adapter",
    "qwen3_vl": "families.qwen3_vl:Qwen3Vl",
    "qwen3_vl_moe": "families.qwen3_vl:Qwen3Vl",
    "smolvlm": "families.smolvlm:SmolVlm",
}


def adapter_of(checkpoint: Checkpoint) -> "Adapter":
    if (model_type := checkpoint.config["model_type"]) not in ADAPTERS:
        raise CheckpointError(
            f"model {checkpoint.name!r} has the architecture {model_type!r}, which verify cannot "
            f"compare with transformers; it can: {', '.join(ADAPTERS)}"
        )
    return resolve_name(f"inlaid.verify.{ADAPTERS[model_type]}")(checkpoint)
