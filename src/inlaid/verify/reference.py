"""transformers' model. It computes in fp32, but widens only one layer's weights at a time."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import logging

from inlaid.errors import CheckpointError
from inlaid.scheduling.machine import available_memory
from inlaid.scheduling.memory import format_size
from inlaid.verify.adapter import Adapter, Inputs
from inlaid.weights import Checkpoint

NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


class Reference:
    def __init__(self, adapter: Adapter, threads: int) -> None:
        torch.set_num_threads(threads)
        self._placeholders = torch.tensor(sorted(adapter.placeholder_ids), dtype=torch.long)
        self._scaled = adapter.scaled
        self._model = _load(adapter)
        self._decoder = self._model.get_decoder()
        _widen(self._model, self._decoder.layers)

    @torch.no_grad()
    def run(self, inputs: Inputs, answer: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The rows at the placeholders, and the log-probabilities before each token of `answer`."""
        tail = torch.tensor([answer[:-1]], dtype=torch.long)
        whole = {name: value for name, value in inputs.items() if name != "attention_mask"}
        whole["input_ids"] = torch.cat([inputs["input_ids"], tail], dim=1)
        for name in whole:
            if name.endswith("token_type_ids"):  # An answer is text.
                whole[name] = nn.functional.pad(whole[name], (0, tail.shape[1]))

        fed: dict[str, Any] = {}
        with self._decoder.register_forward_pre_hook(
            lambda _, __, keywords: fed.update(keywords), with_kwargs=True
        ):
            logits = self._model(**whole, use_cache=False, logits_to_keep=len(answer)).logits
        rows = torch.empty(0)
        if (is_media := torch.isin(whole["input_ids"], self._placeholders)).any():
            deeper = fed.get("deepstack_visual_embeds") or ()
            rows = torch.cat([fed["inputs_embeds"][is_media], *deeper], dim=1)
        return rows, self._scaled(logits[0, -len(answer) :]).log_softmax(-1)


def require_room(checkpoint: Checkpoint) -> None:
    needed, free = sum(f.stat().st_size for f in checkpoint.weight_files()), available_memory()
    if needed > free:
        raise CheckpointError(
            f"transformers needs {format_size(needed)} for the weights of {checkpoint.name!r}, "
            f"and {format_size(free)} is free; verify it on a machine with more memory"
        )


@contextmanager
def quiet() -> Iterator[None]:
    log: Any = logging
    level = log.get_verbosity()
    log.set_verbosity_error()
    hook = log.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.set_verbosity(level)
        log.set_tqdm_hook(hook)


def _load(adapter: Adapter) -> Any:
    """Loads the model in its most common stored dtype, or in fp32 if that would round others."""
    counts: Counter[torch.dtype] = Counter()
    for path in adapter.checkpoint.weight_files():
        with safe_open(path, "pt") as file:
            for stored in map(file.get_slice, file.keys()):
                dtype = NARROW.get(stored.get_dtype(), torch.float32)
                counts[dtype] += math.prod(stored.get_shape())
    ((usual, _),) = counts.most_common(1)
    model = _load_as(adapter, usual)
    wide = sum(x.numel() for x in model.state_dict().values() if x.dtype == torch.float32)
    if usual == torch.float32 or wide >= counts.total() - counts[usual]:
        return model
    del model
    return _load_as(adapter, torch.float32)


def _load_as(adapter: Adapter, dtype: torch.dtype) -> Any:
    model, report = adapter.model_class.from_pretrained(
        adapter.folder,
        config=adapter.config,
        dtype=dtype,
        key_mapping=dict(adapter.renamed) or None,
        experts_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    # transformers fills these with random numbers, which would pass for a disagreement.
    if lacking := sorted(n for n in report["missing_keys"] if not re.search(adapter.unused, n)):
        raise LookupError(f"it finds no {lacking[0]} ({len(lacking)} tensors in all)")
    return model.eval()


def _widen(model: nn.Module, layers: Sequence[nn.Module]) -> None:
    waiting = {id(p) for layer in layers for p in layer.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and id(tensor) not in waiting:
            tensor.data = tensor.data.float()
    stored: dict[nn.Parameter, Tensor] = {}

    def enter(layer: nn.Module, *_: object) -> None:
        for parameter in layer.parameters():
            stored[parameter], parameter.data = parameter.data, parameter.data.float()

    def leave(*_: object) -> None:
        while stored:
            parameter, narrow = stored.popitem()
            parameter.data = narrow

    for layer in layers:
        layer.register_forward_pre_hook(enter)
        layer.register_forward_hook(leave)
