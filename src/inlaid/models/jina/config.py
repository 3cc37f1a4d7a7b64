"""Reads Jina's configs: the size (nano or small), the text model, and the tasks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inlaid.layers.decoder import DecoderConfig
from inlaid.models.llama import decoder_config
from inlaid.npu.layout import task_name
from inlaid.weights.settings import section

TASKS = ("retrieval", "text-matching", "clustering", "classification")
MAX_TOKENS = 32_768


def is_nano(config: Mapping[str, Any]) -> bool:
    """Whether the model is nano. The `model_type` does not tell: nano and small may share it."""
    text_type = section(config, "text_config").get("model_type")
    return text_type in ("eurobert", "llama") or config.get("image_token_index") is not None


def text_config(config: Mapping[str, Any]) -> DecoderConfig:
    text, nano = section(config, "text_config", required=True), is_nano(config)
    if not nano:  # Its config may be Qwen3-VL's, but positions have one axis and no scaling.
        base = (section(text, "rope_parameters") or text).get("rope_theta", 3_500_000.0)
        text |= {"rope_scaling": None, "rope_parameters": {"rope_theta": base}}
    plain = decoder_config(text, "llama" if nano else "qwen3", headless=True)
    return replace(plain, causal=plain.causal and not nano, context=min(plain.context, MAX_TOKENS))


def task_folders(config: Mapping[str, Any]) -> dict[str, str]:
    """Each task's adapter folder, the default first. Empty if one task was merged in."""
    if config["model_type"] != "jina_embeddings_v5_omni":
        return {}
    names = sorted(config.get("task_names") or TASKS, key=lambda name: name != TASKS[0])
    return {task_name(name): f"adapters/{name.replace('_', '-')}" for name in names}
