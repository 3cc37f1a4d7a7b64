"""`POST /v1/rerank`, in the shapes that Cohere's clients and others expect."""

import uuid
from typing import Annotated

from pydantic import Field, Tag
from starlette.responses import Response

from inlaid import notices
from inlaid.core import client
from inlaid.server.embeddings import MAX_INPUTS
from inlaid.server.errors import json_response
from inlaid.server.middleware import RequestLog
from inlaid.server.schemas import ByJsonType, Many, Strict, Text
from inlaid.server.warnings import warnings_field
from inlaid.tasks import rerank
from inlaid.tasks.service import Service


class TextDocument(Strict):
    text: str


Document = Annotated[Text | Annotated[TextDocument, Tag("<dict>")], ByJsonType]


class RerankRequest(Strict):
    model: str | None = Field(None, description="By default, the first that reranks.")
    query: str
    documents: Many[Document] = Field(max_length=MAX_INPUTS)
    top_n: int | None = Field(None, ge=0, description="0 is all.")
    return_documents: bool = True
    priority: int | None = Field(None, description="Ignored.")
    user: str | None = None


async def answer_rerank(body: RerankRequest, service: Service, record: RequestLog) -> Response:
    texts = [given if isinstance(given, str) else given.text for given in body.documents]

    def answer() -> Response:
        with notices.collected() as warnings:
            scores = rerank.score(service, body.query, texts)
        record.prompt_tokens, chances = scores.tokens, scores.chances.tolist()
        best = (-scores.logits).argsort(kind="stable")[: body.top_n or None].tolist()
        results = [
            {"index": index, "relevance_score": chances[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in best
        ]
        usage = {"prompt_tokens": scores.tokens, "total_tokens": scores.tokens}
        whole = {"id": f"rerank-{uuid.uuid4().hex}", "model": record.model, "usage": usage}
        return json_response(whole | {"results": results} | warnings_field(warnings))

    return await client.in_thread(answer)
