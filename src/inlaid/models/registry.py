"""The registry of model families, and how each is recognised. A family is imported when needed.

A package adds a family with an entry point in the group `inlaid.families`, named after the
`model_type` of its configs.
"""

import os
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from inlaid.errors import CheckpointError
from inlaid.models.family import Family
from inlaid.weights import Checkpoint

GROUP = "inlaid.families"
BUILT_IN = {
    "aria": "inlaid.models.aria:Aria",
    "bert": "inlaid.models.bert:Bert",
    "ernie4_5_moe_vl": "inlaid.models.ernie:Ernie",
    "ernie4_5_vl_moe": "inlaid.models.ernie:Ernie",
    "gemma4": "inlaid.models.gemma4:Gemma4",
    "gemma4_text": "inlaid.models.gemma4:Gemma4",
    "granitemoe": "inlaid.models.granite:GraniteMoe",
    "idefics3": "inlaid.models.smolvlm:SmolVlm",
    "inkling_mm_model": "inlaid.models.inkling:Inkling",
    "jina_embeddings_v5_omni": "inlaid.models.jina:JinaOmni",
    "llava_eurobert_audio": "inlaid.models.jina:JinaOmni",
    "llama": "inlaid.models.llama:Llama",
    "ming_talker": "inlaid.models.ming:MingTalker",
    "mpnet": "inlaid.models.bert:Bert",
    "qwen2": "inlaid.models.llama:Llama",
    "qwen3": "inlaid.models.llama:Llama",
    "qwen3_5": "inlaid.models.qwen3_5:Qwen35",
    "qwen3_5_moe": "inlaid.models.qwen3_5:Qwen35",
    "qwen3_5_moe_text": "inlaid.models.qwen3_5:Qwen35Text",
    "qwen3_5_text": "inlaid.models.qwen3_5:Qwen35Text",
    "qwen3_moe": "inlaid.models.qwen3_moe:Qwen3Moe",
    "qwen3_vl": "inlaid.models.qwen3_vl:Qwen3Vl",
    "qwen3_vl_audio": "inlaid.models.jina:JinaOmni",
    "qwen3_vl_moe": "inlaid.models.qwen3_moe:Qwen3VlMoe",
    "roberta": "inlaid.models.bert:Bert",
    "siglip": "inlaid.models.siglip:Siglip",
    "smolvlm": "inlaid.models.smolvlm:SmolVlm",
    "whisper": "inlaid.models.whisper:Whisper",
    "xlm-roberta": "inlaid.models.bert:Bert",
}
# Families whose folders are no ordinary checkpoints, by a pattern of the files that they hold.
BY_FILES = {"*.axmodel": "inlaid.models.jina.compiled:CompiledJina"}
# Of a model with a checkpoint in one of these folders, that part is what runs.
SUBFOLDERS = ("talker",)  # Ming.


class Signature(NamedTuple):
    """Marks a checkpoint that names another family's `model_type`, or none. All must hold."""

    model_type: str | None = None
    architecture: str | None = None
    config_key: str | None = None
    file: str | None = None

    def matches(self, checkpoint: Checkpoint) -> bool:
        config = checkpoint.config
        stated = config.get("architectures")
        return (
            self.model_type in (None, config.get("model_type"))
            and self.architecture in (None, *(stated if isinstance(stated, list) else ()))
            and self.config_key in (None, *config)
            and (self.file is None or checkpoint.has(self.file))
        )


# By the family's key in `BUILT_IN`. Any one signature overrules the config's `model_type`.
SIGNATURES = {
    "ming_talker": (
        Signature(architecture="MingTalkerForCausalLM"),
        Signature(architecture="BailingTalkerForConditionalGeneration"),
        Signature(architecture="BailingTalker2"),
        Signature("qwen2", config_key="text_pad_id"),
        Signature("qwen2", file="s3_bpe/char_mapping.txt"),
    ),
}


def identify(model: str | os.PathLike[str]) -> tuple[Checkpoint, type[Family]]:
    """The checkpoint and the family of a folder or a Hub id."""
    for pattern, name in BY_FILES.items():
        if has_files(model, pattern):
            family: type[Family] = resolve_name(name)
            return family.checkpoint_class(model), family
    checkpoint = Checkpoint(model, SUBFOLDERS)
    return checkpoint, family_of(checkpoint)


def model_types() -> list[str]:
    return sorted({*BUILT_IN, *entry_points(group=GROUP).names})


def family_of(checkpoint: Checkpoint) -> type[Family]:
    marked = (key for key, signs in SIGNATURES.items() if any(s.matches(checkpoint) for s in signs))
    model_type = next(marked, str(checkpoint.config.get("model_type")))
    if model_type in BUILT_IN:
        return resolve_name(BUILT_IN[model_type])
    if outside := entry_points(group=GROUP, name=model_type):
        return outside[model_type].load()
    if checkpoint.config.get("model_type") is None:
        raise checkpoint.invalid("config.json", "there is no model_type to tell its architecture")
    raise CheckpointError(
        f"model {checkpoint.name!r} has the architecture {model_type!r}, which is not "
        f"supported; these are: {', '.join(model_types())}"
    )


def has_files(model: object, pattern: str) -> bool:
    """Whether `model` is a local folder with a file that matches `pattern`."""
    if not isinstance(model, str | os.PathLike):
        return False
    # Unlike pathlib's, these two never raise.
    folder = os.path.expanduser(model)  # noqa: PTH111
    return os.path.isdir(folder) and any(Path(folder).glob(pattern))  # noqa: PTH112
