"""Checkpoints that were published quantized."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.quantized.files import QuantizedFiles
from inlaid.weights.quantized.grouped import Awq, Gptq, PackQuantized
from inlaid.weights.quantized.mixed import Group, Mixed
from inlaid.weights.quantized.nf4 import Nf4
from inlaid.weights.quantized.nvfp4 import Nvfp4
from inlaid.weights.quantized.scaled import Scaled
from inlaid.weights.quantized.scheme import Scheme
from inlaid.weights.settings import misfit
from inlaid.weights.tensors import TensorFiles, Tensors

__all__ = ["Scheme", "scheme_of", "tensor_files"]

MODELOPT_FILE = "hf_quant_config.json"


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise ValueError("with a transform_config")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"in the sparse format {sparsity!r}")
    if settings.get("kv_cache_scheme") and not settings.get("config_groups"):
        return Mixed(settings, [])
    groups = [
        Group(_compressed_group(group, settings.get("format")), group.get("targets") or ["Linear"])
        for group in settings["config_groups"].values()
        if group.get("weights") is not None  # Otherwise it is for activations alone.
    ]
    return Mixed(settings, groups)


def _compressed_group(group: Mapping[str, Any], overall_format: object) -> Scheme:
    weights = group["weights"]
    match group.get("format") or overall_format:
        case "float-quantized" | "int-quantized" | "naive-quantized":
            return Scaled({"weight_block_size": weights.get("block_structure")})
        case "pack-quantized":
            return PackQuantized({**weights, "bits": weights["num_bits"]})
        case "nvfp4-pack-quantized":
            return Nvfp4({})
        case other:
            raise ValueError(f"in the format {other!r}")


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    settings = settings.get("quantization", settings)
    match str(settings.get("quant_algo")).upper():
        case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" | "W8A16":
            return Scaled(settings)
        case "NVFP4" | "W4A16_NVFP4":
            return Nvfp4(settings)
        case "MIXED_PRECISION":
            layers = defaultdict(list)
            for name, own in settings["quantized_layers"].items():
                layers[own["quant_algo"]].append(name)
            groups = [Group(_modelopt({"quant_algo": algo}), own) for algo, own in layers.items()]
            return Mixed(settings, groups)
        case "NONE" if settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"):
            return Mixed(settings, [])
        case other:
            raise ValueError(f"as {other!r}")


METHODS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "awq": Awq,
    "bitsandbytes": Nf4,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": Scaled,
    "fp8": Scaled,
    "gptq": Gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
}


def scheme_of(checkpoint: Checkpoint) -> Scheme | None:
    if not (settings := _settings_of(checkpoint)):
        return None
    method = _method_of(checkpoint, settings)
    variant = ""
    try:
        if method in METHODS:
            return METHODS[method](settings)
    except ValueError as error:
        variant = f" {error}"
    except (AttributeError, KeyError, StopIteration, TypeError, re.error) as error:
        variant = f" and unusual settings ({one_line(error)})"
    raise CheckpointError(
        f"model {checkpoint.name!r} is quantized with {method!r}{variant}, which is not supported; "
        "use the original checkpoint, or one in FP8, GPTQ, AWQ, NF4 or NVFP4"
    )


def _settings_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The quantization settings, if any. `compression_config` is compressed-tensors' older key."""
    config = checkpoint.config
    text = config.get("text_config")
    for key, settings in [
        ("quantization_config", config.get("quantization_config")),
        ("quantization_config", isinstance(text, dict) and text.get("quantization_config")),
        ("compression_config", config.get("compression_config")),
    ]:
        if settings and not isinstance(settings, dict):
            raise checkpoint.invalid("config.json", misfit(key, settings, "an object"))
        if settings and (settings.get("quant_method") or not checkpoint.has(MODELOPT_FILE)):
            return settings
    if not checkpoint.has(MODELOPT_FILE):
        return {}
    return checkpoint.read_json(MODELOPT_FILE) | {"quant_method": "modelopt"}


def _method_of(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str:
    """The `quant_method`, which older ModelOpt and bitsandbytes checkpoints only imply."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if "quant_algo" in settings or "quantization" in settings:
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    raise checkpoint.invalid("config.json", "quantization_config has no quant_method")


def tensor_files(checkpoint: Checkpoint) -> Tensors:
    scheme = scheme_of(checkpoint)
    return QuantizedFiles(checkpoint, scheme) if scheme else TensorFiles(checkpoint)
