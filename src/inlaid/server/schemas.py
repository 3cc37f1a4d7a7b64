"""The bodies of chat and completion requests."""

from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from inlaid.server.errors import ApiError

MAX_CHOICES = 64
MAX_ENTRIES = 4096
MAX_TOP_LOGPROBS = 20

# Other servers' switches that are on by default, so that false does ask for something.
ON_ELSEWHERE = {
    *("do_sample", "add_special_tokens", "spaces_between_special_tokens", "normalize"),
    *("enable_thinking", "include_reasoning", "think", "thinking"),
}

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True, max_length=MAX_ENTRIES)]
Detail = Literal["auto", "low", "high"]


def _json_type(value: object) -> str:
    return f"<{type(value).__name__}>" if isinstance(value, str | list) else "<dict>"


# A union's branch is chosen by the value's JSON type, so that an error names only that branch.
Text = Annotated[str, Tag("<str>")]
ByJsonType = Discriminator(
    _json_type,
    custom_error_type="wrong_type",
    custom_error_message="Input has the wrong type; see /openapi.json",
)


def by_type(message: str) -> Discriminator:
    """Tells objects apart by their `type`. `message` is the error for any other."""
    return Discriminator(
        lambda given: f"<{given.get('type')}>" if isinstance(given, dict) else None,
        custom_error_type="wrong_part",
        custom_error_message=message,
    )


class Strict(BaseModel):
    """A JSON object that allows no coercion, and no unknown field that asks for something. A null
    counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = _field_names(cls)
        return {
            name: value
            for name, value in data.items()
            if value is not None and (name in known or not _asks_nothing(name, value))
        }

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, by_alias=True, serialize_as_any=True)


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _asks_nothing(name: str, value: object) -> bool:
    """Whether an unknown field can be ignored, because it is empty or switched off."""
    return name not in ON_ELSEWHERE if value is False else value in ("", [], {})


class Lenient(Strict):
    """An object within a message. Frameworks add fields there, so unknown ones are ignored."""

    model_config = ConfigDict(extra="ignore")


class Uploaded(Lenient):
    """An object that may have a `file_id` in OpenAI's API. Here that is refused."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_file_id(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id"):
            message = "file_id is not supported, since no files are stored; send a data URL"
            raise ApiError(400, message, param="file_id", code="unsupported_parameter")
        return data


class Url(Lenient):
    url: str
    filename: str | None = Field(None, description="What errors and warnings call the file.")


class ImageUrl(Url):
    detail: Detail | None = None
    max_pixels: int | None = Field(None, gt=0)


class AudioUrl(Url):
    track: int | None = Field(None, gt=0)


class VideoUrl(Url):
    fps: float | None = Field(None, gt=0)
    max_frames: int | None = Field(None, gt=0)
    max_pixels: int | None = Field(None, gt=0)


class Encoded(Lenient):
    data: str
    format: str | None = Field(None, description="Ignored: the content shows the format.")


class EncodedAudio(Encoded):
    track: int | None = Field(None, gt=0)


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class ImagePart(Lenient):
    type: Literal["image_url"]
    image_url: Annotated[Text | Annotated[ImageUrl, Tag("<dict>")], ByJsonType]


class AudioUrlPart(Lenient):
    type: Literal["audio_url"]
    audio_url: Annotated[Text | Annotated[AudioUrl, Tag("<dict>")], ByJsonType]


class VideoPart(Lenient):
    type: Literal["video_url"]
    video_url: Annotated[Text | Annotated[VideoUrl, Tag("<dict>")], ByJsonType]


class InputAudioPart(Lenient):
    type: Literal["input_audio"]
    input_audio: EncodedAudio


class InputVideoPart(Lenient):
    type: Literal["input_video"]
    input_video: Encoded


class File(Uploaded):
    file_data: str = Field(description="A PDF, a TIFF or a picture: a data URL, base64 or a URL.")
    filename: str | None = Field(None, description="What errors and warnings call the file.")
    pages: str | None = Field(None, description="From 1, as in 1-3,7.")
    detail: Detail | None = None
    max_pixels: int | None = Field(None, gt=0)


class FilePart(Lenient):
    type: Literal["file"]
    file: File


Part = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[ImagePart, Tag("<image_url>")]
    | Annotated[AudioUrlPart, Tag("<audio_url>")]
    | Annotated[VideoPart, Tag("<video_url>")]
    | Annotated[InputAudioPart, Tag("<input_audio>")]
    | Annotated[InputVideoPart, Tag("<input_video>")]
    | Annotated[FilePart, Tag("<file>")],
    by_type(
        "A part's type must be text, image_url, input_audio, audio_url, input_video, video_url "
        "or file"
    ),
]


class FunctionCall(Lenient):
    name: str
    arguments: Annotated[Text | Annotated[dict[str, Any], Tag("<dict>")], ByJsonType] = ""


class ToolCall(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text | Annotated[Many[Part], Tag("<list>")], ByJsonType] | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # Some clients' name for `reasoning_content`.

    @model_validator(mode="before")
    @classmethod
    def _refuse_function_call(cls, data: Any) -> Any:
        """Ignoring OpenAI's old `function_call` would lose a part of the conversation."""
        if isinstance(data, dict) and data.get("function_call"):
            message = "a message's function_call is not supported; give it in tool_calls"
            raise ApiError(400, message, param="messages", code="unsupported_parameter")
        return data


class FunctionName(Strict):
    name: str


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChosenTool(Strict):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="A schema is enforced whatever this says.")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Prediction(Strict):
    type: Literal["content"]
    content: Annotated[Text | Annotated[Many[TextPart], Tag("<list>")], ByJsonType]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class SamplingFields(Strict):
    """The engine's sampling keywords. The engine checks their values."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[Text | Annotated[Many[str], Tag("<list>")], ByJsonType] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = Field(None, max_length=4096)
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None


class GenerationRequest(SamplingFields):
    model: str | None = Field(None, description="By default, the first that is served.")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = Field(None, description="Expected text, for speed.")
    user: str | None = None


class ChatRequest(GenerationRequest):
    messages: Many[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Many[Tool] | None = None
    tool_choice: Annotated[Text | Annotated[ChosenTool, Tag("<dict>")], ByJsonType] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | float | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = Field(None, description="By default, unless continuing.")
    # These ask for nothing that would change the answer.
    modalities: list[Literal["text"]] | None = Field(None, max_length=1)
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, Any] | None = None
    verbosity: Literal["medium"] = "medium"
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None


TokenIds = Annotated[list[int], Field(fail_fast=True)]


def _prompt_form(prompt: object) -> str:
    if not isinstance(prompt, list):
        return "<str>"
    first = prompt[0] if prompt else None
    return (
        "<texts>" if isinstance(first, str) else "<lists>" if isinstance(first, list) else "<ids>"
    )


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        Text
        | Annotated[TokenIds, Tag("<ids>")]
        | Annotated[Many[str], Tag("<texts>")]
        | Annotated[Many[TokenIds], Tag("<lists>")],
        Discriminator(_prompt_form),
    ] = ""
    prompt_embeds: Annotated[Text | Annotated[Many[str], Tag("<list>")], ByJsonType] = Field(
        [], description="In place of prompt: base64 of a matrix from torch.save or numpy.save."
    )
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: Literal[1] = 1

    @property
    def embeds(self) -> list[str]:
        return [self.prompt_embeds] if isinstance(self.prompt_embeds, str) else self.prompt_embeds

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if _prompt_form(self.prompt) in ("<str>", "<ids>") else [*self.prompt]
