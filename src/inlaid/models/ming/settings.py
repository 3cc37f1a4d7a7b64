"""Reads the vocoder's hyperparameters from its HyperPyYAML file.

That format names Python classes to call. Here a tag is dropped, and what follows it is data.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml

from inlaid.errors import CheckpointError, one_line
from inlaid.weights import Checkpoint

T = TypeVar("T")

FILE = "audio_detokenizer_stream.yaml"
FLOW_FILE, HIFT_FILE = "flow_stream.pt", "hift_v2.pt"  # The tensors that it describes.
MAX_REFERENCES = 8  # In a chain.
DILATIONS = [1, 3, 5]

# Choices that leave no trace in the tensors: the one that is built here, and the authors' default.
BUILT = {
    "flow.encoder.pos_enc_layer_type": ("rel_pos_espnet", "rel_pos"),
    "flow.encoder.activation_type": ("swish", "swish"),
    "flow.encoder.normalize_before": (True, True),
    "flow.decoder.estimator.act_fn": ("gelu", "snake"),
    "flow.decoder.cfm_params.content.t_scheduler": ("cosine", None),
    "hift.sampling_rate": (24000, 22050),
}


@dataclass(frozen=True)
class Settings:
    heads: int  # The estimator's.
    guidance: float
    strides: list[int]
    hop: int
    dilations: list[list[int]]  # For each residual block of a stage.
    source_dilations: list[list[int]]  # For each stage.
    tone_level: float
    noise_level: float
    voiced_above: float  # Hz.
    slope: float
    peak: float


def read_settings(checkpoint: Checkpoint) -> Settings:
    checkpoint.require(FILE)
    try:
        document = yaml.load(checkpoint.read_text(FILE) or "", _DataLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise checkpoint.unreadable(FILE, one_line(error)) from None

    def read(path: str, kind: Callable[[Any], T], default: object = None) -> T:
        try:
            if (value := _look_up(document, path, default)) is None:
                raise ValueError("is missing")
            return kind(value)
        except ValueError as error:
            raise CheckpointError(f"model {checkpoint.name!r}: in {FILE}, {path} {error}") from None

    for path, (built, default) in BUILT.items():
        read(path, _only(built), default)
    counts = _list_of(_count)
    return Settings(
        heads=read("flow.decoder.estimator.num_heads", _count, 4),
        guidance=read("flow.decoder.cfm_params.content.inference_cfg_rate", _number),
        strides=read("hift.upsample_rates", counts, [8, 8]),
        hop=read("hift.istft_params.hop_len", _count, 4),
        dilations=read("hift.resblock_dilation_sizes", _list_of(counts), [DILATIONS] * 3),
        source_dilations=read(
            "hift.source_resblock_dilation_sizes", _list_of(counts), [DILATIONS] * 2
        ),
        tone_level=read("hift.nsf_alpha", _number, 0.1),
        noise_level=read("hift.nsf_sigma", _number, 0.003),
        voiced_above=read("hift.nsf_voiced_threshold", _number, 10),
        slope=read("hift.lrelu_slope", _number, 0.1),
        peak=read("hift.audio_limit", _number, 0.99),
    )


class _DataLoader(yaml.SafeLoader):
    def untagged(self, _tag: str, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node)
        return self.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value


_DataLoader.add_multi_constructor("!", _DataLoader.untagged)


def _look_up(document: Any, path: str, default: object) -> object:
    """Follows references to top-level keys, which are written `!ref <key>`."""
    value = document
    for key in path.split("."):
        if not isinstance(value, dict) or key not in value:
            return default
        value = value[key]
        for _ in range(MAX_REFERENCES):
            if isinstance(value, str) and (reference := re.fullmatch(r"<(\w+)>", value)):
                value = document.get(reference[1])
    return value


def _only(built: object) -> Callable[[object], None]:
    def check(value: object) -> None:
        if value != built:
            raise ValueError(f"must be {built}; only the vocoder of version 1.5 is supported")

    return check


def _count(value: object) -> int:
    if type(value) is not int or not 1 <= value <= 1024:
        raise ValueError("must be written in whole numbers from 1 to 1024")
    return value


def _number(value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):  # To YAML 1.1, 3e-3 is text.
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("must be a number")


def _list_of(kind: Callable[[object], T]) -> Callable[[object], list[T]]:
    def check(value: object) -> list[T]:
        if not isinstance(value, list) or not value:
            raise ValueError("must be a list")
        return [kind(item) for item in value]

    return check
