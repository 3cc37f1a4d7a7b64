"""Model families, found by the `model_type` of a config.

A package adds a family with an entry point in the group `inlaid.families`, named after the type.
"""

from importlib.metadata import EntryPoint, entry_points

from inlaid.errors import CheckpointError
from inlaid.models.family import Embedding, Encoder, Family, Model, Pooling, Role
from inlaid.weights import Checkpoint

__all__ = ["Embedding", "Encoder", "Family", "Model", "Pooling", "Role", "family_of", "model_types"]

GROUP = "inlaid.families"
BUILT_IN = {
    "aria": "inlaid.models.aria:Aria",
    "ernie4_5_moe_vl": "inlaid.models.ernie:Ernie",
    "ernie4_5_vl_moe": "inlaid.models.ernie:Ernie",
    "granitemoe": "inlaid.models.granite:GraniteMoe",
    "idefics3": "inlaid.models.smolvlm:SmolVlm",
    "inkling_mm_model": "inlaid.models.inkling:Inkling",
    "jina_embeddings_v5_omni": "inlaid.models.jina:JinaOmni",
    "llava_eurobert_audio": "inlaid.models.jina:JinaOmni",
    "llama": "inlaid.models.llama:Llama",
    "ming_talker": "inlaid.models.ming:MingTalker",
    "qwen2": "inlaid.models.llama:Llama",
    "qwen3": "inlaid.models.llama:Llama",
    "qwen3_vl": "inlaid.models.qwen3_vl:Qwen3Vl",
    "qwen3_vl_audio": "inlaid.models.jina:JinaOmni",
    "siglip": "inlaid.models.siglip:Siglip",
    "smolvlm": "inlaid.models.smolvlm:SmolVlm",
    "whisper": "inlaid.models.whisper:Whisper",
}
TALKERS = ("MingTalkerForCausalLM", "BailingTalkerForConditionalGeneration", "BailingTalker2")


def model_types() -> list[str]:
    return sorted({*BUILT_IN, *entry_points(group=GROUP).names})


def family_of(checkpoint: Checkpoint) -> type[Family]:
    model_type = _type_of(checkpoint)
    if model_type in BUILT_IN:
        return EntryPoint(model_type, BUILT_IN[model_type], GROUP).load()
    if outside := entry_points(group=GROUP, name=model_type):
        return outside[model_type].load()
    if checkpoint.config.get("model_type") is None:
        raise checkpoint.invalid("config.json", "there is no model_type to tell its architecture")
    raise CheckpointError(
        f"model {checkpoint.name!r} has the architecture {model_type!r}, which is not "
        f"supported; these are: {', '.join(model_types())}"
    )


def _type_of(checkpoint: Checkpoint) -> str:
    """Ming's talkers have no type of their own: their configs pass for Qwen2's, or name none."""
    config = checkpoint.config
    stated, names = str(config.get("model_type")), config.get("architectures")
    is_named = isinstance(names, list) and any(name in TALKERS for name in names)
    is_disguised = stated == "qwen2" and (
        "text_pad_id" in config or checkpoint.has("s3_bpe/char_mapping.txt")
    )
    return "ming_talker" if is_named or is_disguised else stated
