"""The fields of SentencePiece's `ModelProto` that a tokenizer needs. Others are skipped when a
file is parsed. The `sentencepiece` package would add 6 MB to an install for this alone."""

from enum import IntEnum
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

Piece = IntEnum("Piece", "NORMAL UNKNOWN CONTROL USER_DEFINED UNUSED BYTE")
Trainer = IntEnum("Trainer", "UNIGRAM BPE WORD CHAR")

# For each message, its fields' names, numbers, types and defaults.
_MESSAGES: dict[str, list[tuple[str, int, str, str | None]]] = {
    "ModelProto": [
        ("pieces", 1, "SentencePiece", None),
        ("trainer_spec", 2, "TrainerSpec", None),
        ("normalizer_spec", 3, "NormalizerSpec", None),
    ],
    "SentencePiece": [
        ("piece", 1, "string", None),
        ("score", 2, "float", None),
        ("type", 3, "int32", "1"),
    ],
    "TrainerSpec": [
        ("model_type", 3, "int32", "1"),
        ("treat_whitespace_as_suffix", 24, "bool", None),
        ("byte_fallback", 35, "bool", None),
        ("unk_id", 40, "int32", None),
    ],
    "NormalizerSpec": [
        ("precompiled_charsmap", 2, "bytes", None),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
    ],
}


def _model_class() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, number, kind, default in fields:
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL"
            described.field.add(
                name=name, number=number, label=label, default_value=default, **typed
            )
    return message_factory.GetMessages([file])["ModelProto"]


ModelProto = _model_class()
