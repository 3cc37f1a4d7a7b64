"""The body of `POST /v1/responses`."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from inlaid.server.errors import ApiError
from inlaid.server.schemas import (
    AudioUrlPart,
    ByJsonType,
    Detail,
    Function,
    FunctionName,
    InputAudioPart,
    JsonSchema,
    Lenient,
    Many,
    SamplingFields,
    StreamOptions,
    Strict,
    Text,
    Uploaded,
    VideoPart,
    by_type,
)


class TextContent(Lenient):
    type: Literal["input_text", "output_text", "text"]
    text: str


class ImageContent(Uploaded):
    type: Literal["input_image"]
    image_url: str
    filename: str | None = None
    detail: Detail | Literal["original"] | None = None
    max_pixels: int | None = Field(None, gt=0)


class FileContent(Uploaded):
    type: Literal["input_file"]
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
    pages: str | None = Field(None, description="From 1, as in 1-3,7.")
    detail: Detail | None = None
    max_pixels: int | None = Field(None, gt=0)


Content = Annotated[
    Annotated[TextContent, Tag("<input_text>")]
    | Annotated[TextContent, Tag("<output_text>")]
    | Annotated[TextContent, Tag("<text>")]
    | Annotated[ImageContent, Tag("<input_image>")]
    | Annotated[FileContent, Tag("<input_file>")]
    | Annotated[InputAudioPart, Tag("<input_audio>")]
    | Annotated[AudioUrlPart, Tag("<audio_url>")]
    | Annotated[VideoPart, Tag("<video_url>")],
    by_type(
        "A part's type must be input_text, output_text, input_image, input_file, input_audio, "
        "audio_url or video_url"
    ),
]
Contents = Annotated[Text | Annotated[Many[Content], Tag("<list>")], ByJsonType]


class MessageItem(Lenient):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Contents


class CallItem(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class CallOutputItem(Lenient):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Contents


class Thought(Lenient):
    text: str


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    summary: Many[Thought] = Field([])
    content: Many[Thought] = Field([])


class ItemReference(Lenient):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _item_type(item: object) -> str | None:
    """A message and a reference may both come without a type."""
    if not isinstance(item, dict):
        return None
    implied = "message" if "role" in item or "id" not in item else "item_reference"
    return f"<{item.get('type') or implied}>"


Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[CallItem, Tag("<function_call>")]
    | Annotated[CallOutputItem, Tag("<function_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[ItemReference, Tag("<item_reference>")],
    Discriminator(
        _item_type,
        custom_error_type="wrong_item",
        custom_error_message="An item's type must be message, function_call, "
        "function_call_output, reasoning or item_reference",
    ),
]


class OwnTool(Strict):
    """A function that the client runs. Every other type of tool would run on the server."""

    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _refuse_hosted(cls, data: Any) -> Any:
        if isinstance(data, dict) and (kind := data.get("type")) not in ("function", None):
            message = (
                f"the tool type {kind!r:.60} is not supported, since this server runs no tools; "
                "offer it as a tool of type 'function', and run it yourself"
            )
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
        return data


class FunctionTool(OwnTool, Function):
    defer_loading: bool = Field(False, exclude=True, description="Every tool is loaded at once.")


class ChosenFunction(OwnTool, FunctionName):
    pass


class PlainFormat(Strict):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]
    name: str = "response"


class TextOptions(Strict):
    format: Annotated[
        Annotated[PlainFormat, Tag("<text>")]
        | Annotated[PlainFormat, Tag("<json_object>")]
        | Annotated[SchemaFormat, Tag("<json_schema>")],
        by_type("A format's type must be text, json_object or json_schema"),
    ] = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Strict):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None, description="The summary is always the model's whole thinking."
    )
    context: Literal["auto"] | None = None


class ResponseRequest(SamplingFields):
    model: str | None = Field(None, description="By default, the first that chats.")
    input: Annotated[Text | Annotated[Many[Item], Tag("<list>")], ByJsonType] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[FunctionTool] = Field([])
    tool_choice: Annotated[Text | Annotated[ChosenFunction, Tag("<dict>")], ByJsonType] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = Field({})
    metadata: dict[str, str] = Field({}, max_length=16)
    # These ask for nothing that would change the answer. Thinking is given unencrypted.
    include: Many[Literal["reasoning.encrypted_content"]] = Field([])
    stream_options: StreamOptions = StreamOptions()
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    service_tier: Literal["auto", "default"] = "auto"
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
