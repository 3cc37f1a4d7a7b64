"""Voices: a few seconds of speech, in the forms that the talker and the vocoder continue."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inlaid.errors import InputError
from inlaid.weights.pickled import read_pickled

ENGLISH, CHINESE = "eng_v2", "luna_v2"
PUBLISHED_AT = (
    "https://raw.githubusercontent.com/yongjie-lv/Ming/"
    "85d7e435690f21ae9228244dff4ec9a10fa9e302/data/spks"
)
MAX_FILE_BYTES = 8 << 20
MAX_REFERENCE_CODES = 1500  # 30 seconds.
MAX_AXIS = 2 * MAX_REFERENCE_CODES
MAX_TRANSCRIPT = 2000
MEL_BINS = 80
HAN = re.compile("[\u3400-\u9fff]")


@dataclass(frozen=True, eq=False)
class Voice:
    name: str
    # For the talker's prompt.
    transcript: str
    codes: tuple[int, ...]
    speaker: Tensor  # [192], not normalised.
    # For the vocoder. The codes and the mel may both be empty.
    mel_codes: tuple[int, ...]
    mel: Tensor  # [frames, 80]
    mel_speaker: Tensor  # [192]


def voices_folder() -> Path:
    if chosen := os.environ.get("INLAID_VOICES"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "inlaid/voices").expanduser()


def voice_names(folder: Path | None = None) -> list[str]:
    return sorted(path.stem for path in (folder or voices_folder()).glob("*.pt") if path.is_file())


def load_voice(
    voice: str | os.PathLike[str] | None, text: str = "", folder: Path | None = None
) -> Voice:
    """Reads a voice from a file if `voice` looks like a path, and otherwise finds it by name."""
    if voice is None or (isinstance(voice, str) and not re.search(r"[/\\]|\.pt$", voice)):
        return named_voice(voice, text, folder)
    if not isinstance(voice, str | os.PathLike):
        raise InputError(f"voice must be a name or a path, not {type(voice).__name__}")
    return read_voice(Path(os.path.expanduser(voice)))  # noqa: PTH111 (never raises)


def named_voice(name: str | None, text: str = "", folder: Path | None = None) -> Voice:
    """A voice in the folder. With no name, the published one that suits `text` is preferred."""
    folder = folder or voices_folder()
    names = voice_names(folder)
    suited = CHINESE if HAN.search(text) else ENGLISH
    if name is None:
        name = suited if suited in names or not names else names[0]
    if name in names:
        return read_voice(folder / f"{name}.pt")
    problem = f"there is no voice {name[:80]!r} in {str(folder)!r}"
    if names and name not in (ENGLISH, CHINESE):
        raise InputError(f"{problem}; choose from {', '.join(names)}")
    wanted = name if name in (ENGLISH, CHINESE) else suited
    raise InputError(
        f"{problem}; get a published one ({ENGLISH} is English, {CHINESE} Chinese) with: "
        f'curl -fL --create-dirs -o "{folder / wanted}.pt" {PUBLISHED_AT}/{wanted}.pt'
    )


def read_voice(path: Path) -> Voice:
    try:
        if not os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise ValueError("there is no such file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return _voice(path.stem, read_pickled(path))
    except ValueError as error:
        raise InputError(
            f"cannot use {str(path)!r} as a voice: {error}; a voice is a file such as "
            f"{PUBLISHED_AT}/{ENGLISH}.pt"
        ) from None


def _voice(name: str, saved: Mapping[str, Any]) -> Voice:
    transcript = saved.get("prompt_text")
    if not isinstance(transcript, str) or len(transcript) > MAX_TRANSCRIPT:
        raise ValueError(f"it needs a prompt_text of at most {MAX_TRANSCRIPT} characters")
    codes, speaker = _codes(saved, "prompt_speech_token"), _numbers(saved, "vp_emb", 1)
    if "flow_prompt_speech_token" not in saved:  # Its mel, if any, has another frame rate.
        return Voice(name, transcript, codes, speaker, (), torch.empty(0, MEL_BINS), speaker)
    return Voice(
        name,
        transcript,
        codes,
        speaker,
        _codes(saved, "flow_prompt_speech_token"),
        _numbers(saved, "prompt_speech_feat", 2),
        _numbers(saved, "flow_embedding", 1),
    )


def _codes(saved: Mapping[str, Any], key: str) -> tuple[int, ...]:
    codes = tuple(_entry(saved, key, 1).tolist())
    if not all(type(code) is int and code >= 0 for code in codes):
        raise ValueError(f"its {key} must be whole numbers from 0 up")
    if len(codes) > MAX_REFERENCE_CODES:
        raise ValueError(f"its {key} has {len(codes)} codes, over {MAX_REFERENCE_CODES}")
    return codes


def _numbers(saved: Mapping[str, Any], key: str, axes: int) -> Tensor:
    x = _entry(saved, key, axes)
    if not x.is_floating_point() or not x.float().isfinite().all():
        raise ValueError(f"its {key} must be finite floating-point numbers")
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _entry(saved: Mapping[str, Any], key: str, axes: int) -> Tensor:
    """A checked tensor of the voice file, without its batch axis."""
    x = saved.get(key)
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_meta or x.is_quantized:
        raise ValueError(f"it has no tensor {key}")
    if x.ndim != axes + 1 or len(x) != 1 or not all(0 < size <= MAX_AXIS for size in x.shape):
        wanted = ", ".join(["1", *[f"1 to {MAX_AXIS}"] * axes])
        raise ValueError(f"its {key} is {list(x.shape)}, not [{wanted}]")
    return x.detach()[0]
