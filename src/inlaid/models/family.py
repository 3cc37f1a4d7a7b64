"""What a family of models supplies. All else is shared."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inlaid.errors import InputError
from inlaid.media import Audio
from inlaid.media.speech import Speech
from inlaid.models.call_formats import KNOWN
from inlaid.models.model import EncoderModel, Model
from inlaid.ops import Ops, Precision
from inlaid.prompt import Part, Processor, Prompt, PromptBuilder, Tokenizer, ToolCallFormat
from inlaid.results import Segment, Transcript
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.settings import misfit, section, with_defaults, without_nulls

# What is taken of a prompt's rows. `alignment` is all of them, as `BareDecoder.alignment` gives.
Pooling = Literal["last", "first", "mean", "max", "alignment"]
Role = Literal["query", "document"]
# For the settings that processors share, a value of the kind that each must be.
PROCESSOR_KINDS = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "split_image"), True),
    **dict.fromkeys(("rescale_factor", "fps"), 1.0),
    **dict.fromkeys(("resample", "num_frames", "min_frames", "max_frames"), 1),
    "video_sampling": {},
}


class SpeechParams(NamedTuple):
    """The arguments of a `speak` call."""

    text: str
    voice: str | os.PathLike[str] | None = None
    seed: int | None = None
    thinker_states: ArrayLike | None = None
    opens_paths: bool = True  # If not, a voice can only be a name.


class SpeechChunk(Protocol):
    """One piece of a text to speak: its prompt, and how the generated tokens become sound."""

    prompt: Prompt
    allowed: NDArray[np.bool_]  # The tokens that may be drawn.
    end: int  # The token that ends the piece.
    sampling: Mapping[str, Any]  # Sampling keywords.

    def add(self, token_id: int, /) -> bool:
        """Takes a generated token, and returns whether there is room for another."""

    def sound(self, seed: int, /) -> Generator[None, None, Speech]:
        """Runs the vocoder, on the engine's thread. It yields often, as an encoder does."""


class Synthesizer(Protocol):
    def working_bytes(self) -> int:
        """The working memory of the vocoder for one chunk."""

    def __call__(
        self, params: SpeechParams, prompts: PromptBuilder, /
    ) -> Sequence[Callable[[], SpeechChunk]]:
        """Splits the text, on the caller's thread. Each function builds one chunk when due."""


class Embedding(ABC):
    """How a family makes vectors: the prompt for an input, and which rows of it count."""

    pooling: Pooling = "last"
    width: int | None = None  # Of a vector, if that is not the model's.
    cuts_text = False  # Whether a text that is too long is cut, and not refused.

    @abstractmethod
    def prompt(
        self, prompts: PromptBuilder, parts: Sequence[Part], task: str | None, role: Role | None
    ) -> Prompt: ...

    def check_task(self, task: str | None) -> None:
        if task is not None:
            raise InputError(f"this model has no tasks to choose from; leave out {task!r:.40}")

    def tokens(self, prompt: Prompt) -> int:
        """The prompt's length as reported in `usage`."""
        return len(prompt.token_ids)


class Reranking(Protocol):
    """How a cross-encoder scores a document for a query. Its pooled row is one logit."""

    pooling: Pooling
    gives_logits: bool  # If not, its score is their sigmoid.

    def prompt(self, prompts: PromptBuilder, query: str, document: str) -> Prompt: ...


class TranscriptionParams(NamedTuple):
    """The arguments of a `transcribe` call."""

    language: str | None = None
    translate: bool = False
    prompt: str = ""
    temperature: float = 0.0
    words: bool = False


class DecodingTask(Protocol):
    """A prompt whose continuation the family chooses by its own rules, on the engine's thread."""

    prompt: Prompt

    def choose(self, logits: NDArray[np.float32], /) -> list[int]:
        """The tokens to append, or none to end the sequence."""


T = TypeVar("T")
R = TypeVar("R")


class Runner(Protocol):
    """What a transcriber can have the engine do. Each call blocks, and any thread may make it."""

    def __call__(self, task: DecodingTask, /) -> None:
        """Decodes a task to its end."""

    def align(self, prompt: Prompt, /) -> NDArray[np.float32]:
        """The decoder's `alignment` of the prompt's tokens, from `pool_from` on."""

    def map(self, function: Callable[[T], R], items: Iterable[T], at_once: int) -> Generator[R]:
        """The results in order. Fewer than `at_once` wait when the next item is drawn."""


class Heard(NamedTuple):
    """A segment, and its text with the space that joins it to the one before, if any."""

    segment: Segment
    text: str


class Transcriber(Protocol):
    def __call__(
        self,
        audio: Audio,
        params: TranscriptionParams,
        tokenizer: Tokenizer,
        run: Callable[[DecodingTask], None],
    ) -> Transcript:
        """Runs on the caller's thread. `run` blocks until the engine has finished a task."""


@runtime_checkable
class StreamingTranscriber(Protocol):
    def stream(
        self, audio: Audio, params: TranscriptionParams, tokenizer: Tokenizer, run: Runner
    ) -> Generator[Heard, None, Transcript]:
        """Yields each segment as it is heard, and can time words."""


class Family(ABC):
    """Reads a checkpoint's configs, without its weights.

    A `ValueError`, `KeyError` or `TypeError` raised here is reported as a fault of the config.
    """

    # What `auto` means for each part, where the back end is fast at it. In place of bf16, it
    # takes int16 where that is faster.
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8"}
    renamed: ClassVar[Mapping[str, str]] = {}  # Patterns in stored names, and what `build` uses.
    option_names: ClassVar[tuple[str, ...]] = ()
    stop_strings: ClassVar[tuple[str, ...]] = ()  # For turns that end in text, not in a token.
    # The formats that this architecture is published with. Its chat template picks among them.
    call_formats: ClassVar[tuple[ToolCallFormat, ...]] = ()
    checkpoint_class: ClassVar[type[Checkpoint]] = Checkpoint  # Opens a folder in `BY_FILES`.
    # A compiled model comes from `load`, and runs as it is: in one process, without adapters.
    is_compiled: ClassVar[bool] = False
    # The `Engine` calls that it serves if it has a head. `embed` is added if it has an `embedding`.
    abilities: ClassVar[tuple[str, ...]] = ("chat", "generate")
    embedding: Embedding | None = None
    reranking: Reranking | None = None
    transcriber: Transcriber | None = None
    may_draft = False  # Whether to build a draft head, where the checkpoint has one.
    missing: Sequence[str] = ()  # Files or tensors whose absence keeps the model from speaking.

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        for name in processor_options:
            if name not in self.option_names:
                raise InputError(
                    f"this model has no processor option {name!r}; "
                    f"it has: {', '.join(self.option_names) or 'none'}"
                )
        self.processor = Processor()

    @property
    def uses_torch(self) -> bool:
        """Whether its buffers are torch tensors, so that it may compute with torch outside decode
        steps. They are for a family from another package, unless it sets this to False."""
        return not type(self).__module__.startswith("inlaid.")

    @abstractmethod
    def build(self, weights: Weights) -> Model | EncoderModel: ...

    def load(self, ops: Ops) -> Model:
        """Opens a compiled model. `build` then gives only its outline, for the memory plan."""
        raise NotImplementedError

    def possible_call_formats(self) -> tuple[ToolCallFormat, ...]:
        return (*self.call_formats, *KNOWN)

    def rename(self, name: str) -> str | None:
        """The name that `build` uses for a stored tensor, or None to skip it."""
        for pattern, replacement in self.renamed.items():
            name = re.sub(pattern, replacement, name)
        return None if ".rotary_emb." in name else name


def processor_settings(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    """The settings of the `image` or `video` processor, wherever the checkpoint keeps them. As in
    transformers, a null stands for the default, so it is left out."""
    file = "processor_config.json"
    try:
        stored = section(checkpoint.read_json(file), f"{kind}_processor")
        if not stored and kind != "image":
            stored = checkpoint.read_json(file := f"{kind}_preprocessor_config.json")
        if not stored:
            stored = checkpoint.read_json(file := "preprocessor_config.json")
        stored = without_nulls(stored)
        for key in ("image_mean", "image_std"):
            values = stored.get(key, 0)
            for value in values if isinstance(values, list) and len(values) in (1, 3) else [values]:
                if type(value) not in (int, float):
                    raise ValueError(misfit(key, values, "one number or three"))
        return with_defaults(stored, {k: x for k, x in PROCESSOR_KINDS.items() if k in stored})
    except ValueError as error:
        raise checkpoint.invalid(file, str(error)) from None
