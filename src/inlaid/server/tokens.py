"""`POST /tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from inlaid.core import client
from inlaid.server.errors import ApiError, json_response
from inlaid.server.jobs import Preparer
from inlaid.server.schemas import ChatRequest, Many, Message, Strict, Tool
from inlaid.server.warnings import warnings_field
from inlaid.tasks.service import Service

# The tokenizer takes about 150 bytes for each character.
MAX_CHARACTERS = 1_000_000


class TokenizeRequest(Strict):
    model: str | None = Field(None, description="By default, the first that chats.")
    prompt: str | None = Field(None, max_length=MAX_CHARACTERS)
    add_special_tokens: bool = Field(True, description="To a prompt. A template writes its own.")
    return_token_strs: bool = False
    messages: Many[Message] | None = Field(None, min_length=1, description="In place of prompt.")
    tools: Many[Tool] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class DetokenizeRequest(Strict):
    model: str | None = Field(None, description="By default, the first that chats.")
    tokens: list[Annotated[int, Field(ge=0, lt=1 << 32)]] = Field(fail_fast=True)


async def answer_tokenize(body: TokenizeRequest, service: Service, preparer: Preparer) -> Response:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "give either prompt or messages", param="prompt")
    tokenizer, job = service.tokenizer, None
    if body.messages:
        shared = ChatRequest.model_fields.keys() & TokenizeRequest.model_fields.keys()
        chat = ChatRequest.model_construct(**{name: getattr(body, name) for name in shared})
        (job,) = await preparer.chat(service, chat)

    def answer() -> Response:
        with service.call() as warnings:
            text = tokenizer.screen(body.prompt or "")
        tokens = (
            job.prompt.token_ids if job else tokenizer.encode(text, framed=body.add_special_tokens)
        )
        whole = {
            "count": len(tokens),
            "max_model_len": service.prompts.context,
            "tokens": tokens,
            "token_strs": list(map(tokenizer.token_of, tokens)) if body.return_token_strs else None,
        }
        return json_response(whole | warnings_field(job.warnings if job else warnings))

    return await client.in_thread(answer)


async def answer_detokenize(body: DetokenizeRequest, service: Service) -> Response:
    def answer() -> Response:
        if unknown := [i for i in set(body.tokens) if service.tokenizer.token_of(i) is None]:
            message = f"this model has no token {min(unknown)}; give ids from its /tokenize"
            raise ApiError(400, message, param="tokens")
        return json_response({"prompt": service.tokenizer.decode(body.tokens, keep_controls=True)})

    return await client.in_thread(answer)
