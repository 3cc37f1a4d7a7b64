"""Checkpoints that were published quantized."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.quantized.files import QuantizedFiles
from inlaid.weights.quantized.grouped import Awq, Gptq, PackQuantized
from inlaid.weights.quantized.nf4 import Nf4
from inlaid.weights.quantized.nvfp4 import Nvfp4
from inlaid.weights.quantized.scaled import Scaled
from inlaid.weights.quantized.scheme import Scheme
from inlaid.weights.tensors import TensorFiles, Tensors

__all__ = ["Scheme", "scheme_of", "tensor_files"]


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise ValueError("with a transform_config")
    weights = next(iter(settings["config_groups"].values()))["weights"]
    match settings.get("format"):
        case "float-quantized" | "int-quantized" | "naive-quantized":
            return Scaled({**settings, "weight_block_size": weights.get("block_structure")})
        case "pack-quantized":
            return PackQuantized({**settings, **weights, "bits": weights["num_bits"]})
        case other:
            raise ValueError(f"in the format {other!r}")


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    settings = settings.get("quantization", settings)
    match str(settings.get("quant_algo")).upper():
        case "FP8":
            return Scaled(settings)
        case "NVFP4":
            return Nvfp4(settings)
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
}


def scheme_of(checkpoint: Checkpoint) -> Scheme | None:
    if settings := checkpoint.config.get("quantization_config"):
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
    elif checkpoint.has("hf_quant_config.json"):
        settings, method = checkpoint.read_json("hf_quant_config.json"), "modelopt"
    else:
        return None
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


def tensor_files(checkpoint: Checkpoint) -> Tensors:
    scheme = scheme_of(checkpoint)
    return QuantizedFiles(checkpoint, scheme) if scheme else TensorFiles(checkpoint)
