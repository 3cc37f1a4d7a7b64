"""How a decoder may be divided, and what each process gets of its machine."""

import os
from collections.abc import Iterable
from math import gcd

from inlaid.errors import InputError
from inlaid.layers.decoder import DecoderConfig
from inlaid.ops import require_torch
from inlaid.weights import Share


def in_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def read_share(ranks: int, stages: int, process: int) -> Share:
    for name, degree in (("tensor_parallel", ranks), ("pipeline_parallel", stages)):
        if type(degree) is not int or degree < 1:
            raise InputError(f"{name} must be a whole number from 1, not {degree!r:.40}")
    return Share(ranks, stages, process)


def require_divisible(config: DecoderConfig | None, share: Share) -> None:
    if not (config and (layers := len(config.attention))):
        raise InputError("this model has no decoder to divide; run it in one process")
    heads = gcd(*(layer.kv_heads for layer in config.attention))
    if heads % share.ranks:
        divisors = (degree for degree in range(1, heads + 1) if heads % degree == 0)
        raise InputError(
            f"tensor_parallel={share.ranks} does not divide this model's key heads; "
            f"these do: {_listed(divisors)}"
        )
    if share.stages > layers:
        raise InputError(
            f"pipeline_parallel={share.stages} does not divide this model's {layers} layers; "
            f"1 to {layers} do"
        )


def neighbours(share: Share) -> int:
    """How many of the model's processes run on this machine."""
    if share.processes > 1 and in_torchrun():
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return share.processes


def threads_for(share: Share, threads: int) -> int:
    """One process's threads. The ranks of a stage run at once and share the cores, but stages run
    in turn. torchrun divides the cores itself."""
    return threads if in_torchrun() else max(1, threads // share.ranks)


def device_for(share: Share, device: str) -> str:
    """The device of one process. On a machine with GPUs, each process takes the next one."""
    if share.processes == 1:
        return device
    require_torch("a model in several processes")
    import torch

    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if device not in ("auto", "cuda"):
        raise InputError(f"several processes run on 'cpu' or 'cuda', not on {device!r}")
    if (found := torch.cuda.device_count()) < neighbours(share):
        raise InputError(f"{neighbours(share)} processes need a GPU each, but there are {found}")
    return f"cuda:{os.environ['LOCAL_RANK'] if in_torchrun() else share.process}"


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))
