"""`POST /v1/embeddings`: the request and the response."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, Tag, model_validator
from starlette.responses import Response

from inlaid import notices
from inlaid.core import client
from inlaid.prompt.messages import read_conversation
from inlaid.server.errors import ApiError, json_response
from inlaid.server.jobs import Preparer
from inlaid.server.middleware import RequestLog
from inlaid.server.schemas import ByJsonType, ImageUrl, Many, Message, Strict, Text, Url, VideoUrl
from inlaid.server.warnings import warnings_field
from inlaid.tasks.embed import Embedder
from inlaid.tasks.service import Service

MAX_INPUTS = 2048


class JointInput(Strict):
    """An input that gets one vector for all its parts, which are read in this order."""

    video: Annotated[Text | Annotated[VideoUrl, Tag("<dict>")], ByJsonType] | None = None
    image: Annotated[Text | Annotated[ImageUrl, Tag("<dict>")], ByJsonType] | None = None
    audio: Annotated[Text | Annotated[Url, Tag("<dict>")], ByJsonType] | None = None
    text: str | None = None


Joint = Annotated[JointInput, Tag("<dict>")]
Entry = Annotated[Text | Joint, ByJsonType]
Entries = Annotated[
    list[Entry], Field(fail_fast=True, min_length=1, max_length=MAX_INPUTS), Tag("<list>")
]


class EmbeddingRequest(Strict):
    model: str | None = Field(None, description="By default, the first that makes vectors.")
    input: Annotated[Text | Joint | Entries, ByJsonType] | None = None
    messages: Many[Message] | None = Field(None, min_length=1, description="In place of input.")
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    task: str | None = None
    role: Literal["query", "document"] | None = None
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_token_ids(cls, data: Any) -> Any:
        given = data.get("input") if isinstance(data, dict) else None
        if given and isinstance(given, list) and isinstance(given[0], int | list):
            message = (
                "input takes text, not token ids, which clients make with another tokenizer; in "
                "LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
            )
            raise ApiError(400, message, param="input")
        return data


async def answer_embeddings(
    body: EmbeddingRequest, service: Service, preparer: Preparer, record: RequestLog
) -> Response:
    task, contents = _read(body)
    embedder = Embedder(service, task, body.role, body.dimensions)
    messages = [{"role": "user", "content": content} for content in contents]
    await preparer.resolve_media(messages)

    def answer() -> Response:
        with notices.collected() as warnings:
            vectors = embedder.all([message.parts for message in read_conversation(messages)])
        record.prompt_tokens = vectors.tokens
        data = [
            {"object": "embedding", "index": i, "embedding": _encode(row, body.encoding_format)}
            for i, row in enumerate(vectors.values)
        ]
        usage = {"prompt_tokens": vectors.tokens, "total_tokens": vectors.tokens}
        whole = {"object": "list", "data": data, "model": record.model, "usage": usage}
        return json_response(whole | warnings_field(warnings))

    return await client.in_thread(answer)


def _read(body: EmbeddingRequest) -> tuple[str | None, list[list[dict[str, Any]]]]:
    """Return the task, and each input as the content of a message."""
    if (body.input is None) == (body.messages is None):
        raise ApiError(400, "give either input or messages", param="input")
    if body.input is not None:
        entries = body.input if isinstance(body.input, list) else [body.input]
        return body.task, [_content_of(entry) for entry in entries]

    by_role: dict[str, list[dict[str, Any]]] = {"system": [], "user": []}
    for message in body.messages or ():
        content = message.plain().get("content", "")
        parts = _content_of(content) if isinstance(content, str) else content
        if parts := [part for part in parts if part.get("text") != ""]:
            by_role.setdefault(message.role, []).extend(parts)
    instruction = [part.get("text") for part in by_role["system"]]
    if (
        len(by_role) > 2
        or not by_role["user"]
        or None in instruction
        or (instruction and body.task)
    ):
        fault = "messages must be the user's, after a system text that stands for the task, if any"
        raise ApiError(400, fault, param="messages")
    return body.task or " ".join(map(str, instruction)) or None, [by_role["user"]]


def _content_of(entry: str | JointInput) -> list[dict[str, Any]]:
    given = {"text": entry} if isinstance(entry, str) else entry.plain()
    if not given:
        raise ApiError(400, "an input needs a text, image, audio or video", param="input")
    named = {kind if kind == "text" else f"{kind}_url": value for kind, value in given.items()}
    return [{"type": kind, kind: value} for kind, value in named.items()]


def _encode(row: NDArray[np.float32], form: str) -> object:
    return base64.b64encode(row.astype("<f4").data).decode() if form == "base64" else row.tolist()
