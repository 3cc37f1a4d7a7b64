"""Flags that mean the same in every command. A group is a dataclass, spread into a signature."""

import functools
import gc
import glob
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from inlaid.cli.terminal import progress_bar
from inlaid.errors import InputError

if TYPE_CHECKING:
    from inlaid.config import EngineConfig
    from inlaid.engine import Engine
    from inlaid.media import Media
    from inlaid.tasks.service import Service

Model = Annotated[str, Option("--model", "-m", help="A folder, or an id on the Hugging Face Hub.")]
System = Annotated[str | None, Option(help="A system message.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Track = Annotated[int | None, Option(min=1, help="Which sound track to hear, from 1.")]
Transcribe = Annotated[bool, Option(help="Give a model that cannot hear a transcript of sound.")]
Pages = Annotated[str | None, Option(help="Which pages, from 1, as in 1-3,7.")]
SkipExisting = Annotated[
    bool, Option("--skip-existing", help="Do nothing where the output is already there.")
]


def _expand_patterns(paths: list[str] | None) -> list[str] | None:
    """Expand `*.jpg` in the arguments that name files, which no shell does on Windows."""
    if sys.platform != "win32" or not paths:
        return paths
    # Only * and ? are wildcards there. What matches nothing, such as a URL, stays as it is.
    found = (sorted(glob.glob(path.replace("[", "[[]"))) or [path] for path in paths)  # noqa: PTH207
    return [match for matches in found for match in matches]


@dataclass
class EngineFlags:
    precision: Annotated[str, Option(help="auto, int4, int8, int16, bf16 or fp32.")] = "auto"
    device: Annotated[str, Option(help="auto, or a torch device.")] = "auto"
    threads: Annotated[int | None, Option(help="By default, one for each core.")] = None
    memory: Annotated[str | None, Option(help="A budget for the model, such as 4GiB.")] = None
    lora: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]PATH", help="An adapter to merge. With names, repeatable."),
    ] = None
    tensor_parallel: Annotated[int, Option(min=1, help="Processes that divide each layer.")] = 1
    pipeline_parallel: Annotated[int, Option(min=1, help="Processes that divide the layers.")] = 1
    speculate: Annotated[bool, Option(help="Check drafted tokens, for the same answer.")] = True
    kv_precision: Annotated[str, Option(help="auto, int8, int16, bf16 or fp32.")] = "auto"

    def options(self) -> dict[str, Any]:
        """The keywords for `Engine`. In a torchrun job, only the first process returns."""
        if self.tensor_parallel * self.pipeline_parallel > 1:
            from inlaid.ops import require_torch

            require_torch("running in several processes")
            from inlaid.execution.parallel.worker import run_torchrun_worker

            run_torchrun_worker()
        return asdict(self) | {"lora": _read_adapters(self.lora or [])}

    def open(self, model: str) -> "Engine":
        gc.disable()  # Imports and loading would spend much of their time collecting.
        try:
            from inlaid.engine import Engine

            return Engine(model, **self.options())
        finally:
            gc.freeze()  # Moves those objects to the oldest generation, which is rarely scanned.
            gc.unfreeze()
            gc.enable()

    @contextmanager
    def serving(
        self, model: str, ability: str, plan: Callable[..., "EngineConfig"] | None = None
    ) -> Iterator["Service"]:
        """Load a model for the block. One without `ability` is refused before it is fetched."""
        from inlaid.config import EngineConfig
        from inlaid.tasks.service import Service

        with progress_bar():
            config = (plan or EngineConfig)(model, **self.options())
            config.require(ability)
            service = Service(config)
        try:
            yield service
        finally:
            service.core.close()


def _read_adapters(given: list[str]) -> str | dict[str, str] | None:
    if len(given) == 1 and ("=" not in given[0] or Path(given[0]).is_dir()):
        return given[0]
    named = {name: path for name, _, path in (entry.partition("=") for entry in given) if path}
    if len(named) < len(given):
        raise InputError("several adapters need a name each, as in --lora a=PATH --lora b=PATH")
    return named or None


@dataclass
class VectorFlags:
    task: Annotated[str | None, Option(help="The model's task, or an instruction.")] = None
    dimensions: Annotated[int | None, Option(help="Cut each vector to this length.")] = None


@dataclass
class SamplingFlags:
    max_tokens: Annotated[int | None, Option(help="Cut the answer at this many tokens.")] = None
    min_tokens: Annotated[int | None, Option(help="Do not stop before this many.")] = None
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest.")] = None
    top_p: Annotated[float | None, Option(help="Draw from this much of the probability.")] = None
    top_k: Annotated[int | None, Option(help="Draw from this many tokens.")] = None
    min_p: Annotated[float | None, Option(help="Least probability, relative to the best.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, Option(help="Stop at this text; repeatable.")] = None
    repetition_penalty: Annotated[float | None, Option(help="1 is none.")] = None
    presence_penalty: Annotated[float | None, Option(help="0 is none.")] = None
    frequency_penalty: Annotated[float | None, Option(help="0 is none.")] = None
    logit_bias: Annotated[list[str] | None, Option(metavar="ID=BIAS", help="Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the answer's end.")] = False
    top_logprobs: Annotated[int | None, Option(help="Alternatives per token, with --json.")] = None
    schema: Annotated[str | None, Option(help="A JSON schema, or its file, for the answer.")] = None
    prediction: Annotated[
        str | None, Option(metavar="FILE", help="Text that the answer will resemble, for speed.")
    ] = None
    adapter: Annotated[str | None, Option(help="Which --lora NAME to answer with.")] = None

    def keywords(self) -> dict[str, Any]:
        if not all("=" in entry for entry in self.logit_bias or ()):
            raise InputError("--logit-bias takes a token id and a number, as in 504=-100")
        return asdict(self) | {
            "logit_bias": dict(entry.split("=", 1) for entry in self.logit_bias or ()),
            "schema": None if self.schema is None else _read_schema(self.schema),
            "prediction": None if self.prediction is None else _read_prediction(self.prediction),
        }


def _read_prediction(path: str) -> str:
    """Read the file of --prediction. Bytes that are not UTF-8 are replaced: it is only a draft."""
    from inlaid.sampling.params import MAX_PREDICTION_LENGTH

    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_PREDICTION_LENGTH + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; --prediction takes a text file") from None


def _read_schema(given: str) -> object:
    inline = given.lstrip().startswith("{")
    name = "--schema" if inline else given
    try:
        # From bytes, the parser works out UTF-8 or UTF-16, with or without a byte order mark.
        return json.loads(given if inline else Path(given).read_bytes())
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}; give a JSON schema or its file") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: is not valid JSON ({error})") from None


@dataclass
class MediaFlags:
    detail: Annotated[str | None, Option(help="'low' looks at a picture once, whole.")] = None
    max_pixels: Annotated[int | None, Option(help="The most pixels to look at.")] = None
    fps: Annotated[float | None, Option(help="Frames to take from each second of video.")] = None
    max_frames: Annotated[int | None, Option(help="The most frames to take from a video.")] = None
    track: Track = None

    def open(self, path: str) -> "Media":
        """Open a file as the kind that its content shows, with the flags that apply to it."""
        from inlaid.media.detect import from_file, with_options

        return with_options(from_file(path, bool(self.fps or self.max_frames)), asdict(self))


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command, so that each field of a dataclass parameter becomes a flag."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    flat = [p for p in own if p.name not in groups]
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def gather(**flags: Any) -> None:
        gathered = {
            name: group(**{field.name: flags.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        if "files" in flags:
            flags["files"] = _expand_patterns(flags["files"])
        command(**flags, **gathered)

    keywords = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in flat]
    gather.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    gather.__annotations__ = {p.name: p.annotation for p in flat}
    return gather
