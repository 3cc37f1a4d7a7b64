"""The settings in PEFT's `adapter_config.json` that decide what an adapter's tensors mean."""

import math
import re
from typing import Any

from inlaid.weights.settings import section, setting

# Settings under which the adapted matrix is not simply W + scale * B A.
VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# Initializations that change the base weights, so that the adapter fits only the changed ones.
REWRITING_INITS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")
DEFAULT_RANK, DEFAULT_ALPHA = 8, 8.0  # PEFT's.


class LoraConfig:
    """A `ValueError` names the setting that cannot be used."""

    def __init__(self, config: object) -> None:
        if not isinstance(config, dict):
            raise ValueError("it holds no JSON object")
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise ValueError(f"its peft_type is {kind!r}, and only LORA is supported")
        for name in VARIANTS:
            if config.get(name):
                raise ValueError(f"{name} is not supported")
        if str(start := config.get("init_lora_weights")).lower().startswith(REWRITING_INITS):
            raise ValueError(
                f"init_lora_weights is {start!r}; have PEFT convert it to a plain LoRA"
            )
        self._config = config

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._for_module(module, "r", "rank_pattern", DEFAULT_RANK)
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern", DEFAULT_ALPHA)
        if rank < 1:
            raise ValueError(f"r is {rank}, not a positive number")
        is_stabilized = setting(self._config, "use_rslora", False)
        return rank, alpha / (math.sqrt(rank) if is_stabilized else rank)

    def unties(self, tensor: str) -> bool:
        """Whether the tensor is in `modules_to_save`, which PEFT trains as untied copies."""
        return any(f"{module}." in tensor for module in self._config.get("modules_to_save") or ())

    def _for_module(self, module: str, key: str, exceptions: str, default: float) -> Any:
        patterns = section(self._config, exceptions)
        for pattern in patterns:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return setting(patterns, pattern, default)
        return setting(self._config, key, default)
