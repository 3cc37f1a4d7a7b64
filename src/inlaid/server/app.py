"""The FastAPI application and its routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Form, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from inlaid import __version__
from inlaid.core.client import in_thread
from inlaid.media.speech import FORMATS
from inlaid.server.embeddings import EmbeddingRequest, answer_embeddings
from inlaid.server.errors import ApiError, as_api_error, json_response, no_such_route
from inlaid.server.formatters import ChatFormatter, CompletionFormatter
from inlaid.server.generation import GenerationResponse
from inlaid.server.jobs import Preparer
from inlaid.server.metrics import Metrics
from inlaid.server.middleware import RequestMiddleware
from inlaid.server.ocr import OcrRequest, answer_ocr
from inlaid.server.page import page_response
from inlaid.server.page.markdown import MarkdownRequest, tree_of
from inlaid.server.progress import ProgressMiddleware, Reports
from inlaid.server.rerank import RerankRequest, answer_rerank
from inlaid.server.responses.formatter import ResponseFormatter
from inlaid.server.responses.schemas import ResponseRequest
from inlaid.server.responses.store import ResponseStore
from inlaid.server.responses.translation import chat_request
from inlaid.server.schemas import ChatRequest, CompletionRequest
from inlaid.server.served_models import ServedModels
from inlaid.server.settings import Settings
from inlaid.server.speech import SpeechRequest, answer_speech
from inlaid.server.tokens import (
    DetokenizeRequest,
    TokenizeRequest,
    answer_detokenize,
    answer_tokenize,
)
from inlaid.server.transcriptions import TranscriptionForm, answer_transcription
from inlaid.server.uploads import TRANSCRIPTIONS, TRANSLATIONS, UploadRoute
from inlaid.server.warnings import WARNINGS_HEADER
from inlaid.tasks.service import Service

Responses = dict[int | str, dict[str, Any]]
Upload = Annotated[TranscriptionForm, Form(media_type="multipart/form-data")]

ERRORS: Responses = {
    "default": {"description": "OpenAI's error object.", "content": {"application/json": {}}}
}
STREAMS: Responses = ERRORS | {200: {"content": {"text/event-stream": {}}}}
TRANSCRIPTS: Responses = ERRORS | {
    200: {"content": {"text/plain": {}, "text/vtt": {}, "text/event-stream": {}}}
}
SOUNDS: Responses = ERRORS | {200: {"content": {f.media_type: {} for f in FORMATS.values()}}}


def create_app(settings: Settings) -> FastAPI:
    """Build the application. It loads the models here, unless `settings.lazy` is set."""
    served, preparer = ServedModels(settings), Preparer(settings)
    metrics, store = Metrics(served.loaded), ResponseStore(settings.max_body)
    reports: Reports = {}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        forgetting = asyncio.create_task(store.forget_in_time())
        yield
        forgetting.cancel()
        preparer.close()
        served.close()

    app = FastAPI(
        title="Inlaid",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # Those pages load their scripts from elsewhere.
        redoc_url=None,
        responses=ERRORS,
    )
    app.add_middleware(ProgressMiddleware, reports=reports)
    app.add_middleware(RequestMiddleware, settings=settings, metrics=metrics)
    if origins := settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[WARNINGS_HEADER],
        )

    @app.exception_handler(HTTPException)
    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            error = no_such_route(
                request.method, request.scope["path"], app.openapi()["paths"], error
            )
        return as_api_error(error).response()

    async def choose(
        request: Request, model: str | None, ability: str | None
    ) -> tuple[str, Service]:
        name = request.scope["record"].model = served.resolve(model, ability or "chat")
        request.scope["held"].enter_context(served.using(name))
        return name, await served.get(name, ability)

    def describe(name: str) -> dict[str, Any]:
        model = served.resolve(name)
        return {
            "id": name,
            "object": "model",
            "created": served.created,
            "owned_by": "inlaid",
            "abilities": served.abilities(model),
            "input": served.inputs(model),
            **({"alias_of": model} if model != name else {}),
        }

    @app.post("/v1/chat/completions", responses=STREAMS)
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        name, service = await choose(request, body.model, "chat")
        jobs = await preparer.chat(service, body.model_copy(update={"model": name}))
        formatter = ChatFormatter(name, service.vocabulary, jobs[0].sampling.top_logprobs)
        return GenerationResponse(service.core, jobs, body, formatter)

    @app.post("/v1/responses", responses=STREAMS)
    async def responses(body: ResponseRequest, request: Request) -> Response:
        conversation = store.conversation(body)
        chat = chat_request(body, conversation)
        name, service = await choose(request, body.model, "chat")
        jobs = await preparer.chat(service, chat.model_copy(update={"model": name}))
        formatter = ResponseFormatter(name, body, partial(store.keep, conversation))
        return GenerationResponse(service.core, jobs, chat, formatter)

    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, stream: Literal["false"] = "false") -> Response:
        return json_response(store.response(response_id))

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.post("/v1/completions", responses=STREAMS)
    async def completions(body: CompletionRequest, request: Request) -> Response:
        name, service = await choose(request, body.model, "generate")
        jobs = await preparer.completion(service, body.model_copy(update={"model": name}))
        texts = [
            given if isinstance(given, str) else service.tokenizer.decode(given, keep_controls=True)
            for given in body.prompts
            if body.echo
        ]
        echoes = [text for text in texts for _ in range(body.n)]
        formatter = CompletionFormatter(name, service.vocabulary, body.logprobs, echoes)
        return GenerationResponse(service.core, jobs, body, formatter)

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
        _, service = await choose(request, body.model, "embed")
        return await answer_embeddings(body, service, preparer, request.scope["record"])

    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    @app.post("/rerank")
    async def rerank(body: RerankRequest, request: Request) -> Response:
        _, service = await choose(request, body.model, "rerank")
        return await answer_rerank(body, service, request.scope["record"])

    @app.post("/v1/ocr", responses=STREAMS)
    async def ocr(body: OcrRequest, request: Request) -> Response:
        has_reader = any("read" in served.abilities(name) for name in served.names)
        model = served.resolve(body.model, "read" if has_reader else "chat")
        if model in settings.adapters:
            raise ApiError(400, f"the adapter {model!r} cannot read; choose a model", param="model")
        return await answer_ocr(body, *await choose(request, model, "chat"), preparer)

    uploads = APIRouter(route_class=UploadRoute)

    @uploads.post(TRANSCRIPTIONS, responses=TRANSCRIPTS)
    async def transcriptions(form: Upload, request: Request) -> Response:
        _, service = await choose(request, form.model, "transcribe")
        return await answer_transcription(form, service, translate=False)

    @uploads.post(TRANSLATIONS, responses=TRANSCRIPTS)
    async def translations(form: Upload, request: Request) -> Response:
        _, service = await choose(request, form.model, "transcribe")
        return await answer_transcription(form, service, translate=True)

    app.include_router(uploads)

    @app.post("/v1/audio/speech", responses=SOUNDS, response_class=Response)
    async def speech(body: SpeechRequest, request: Request) -> Response:
        if "speak" not in served.abilities(name := served.resolve(body.model, "speak")):
            message = f"model {name!r} cannot speak; serve and choose a talker"
            raise ApiError(400, message, param="model")  # Before a default is loaded in vain.
        _, service = await choose(request, name, "speak")
        return await answer_speech(body, service)

    @app.post("/tokenize")
    async def tokenize(body: TokenizeRequest, request: Request) -> Response:
        _, service = await choose(request, body.model, None)
        return await answer_tokenize(body, service, preparer)

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
        _, service = await choose(request, body.model, None)
        return await answer_detokenize(body, service)

    @app.get("/v1/models")
    async def models() -> Response:
        names = [*served.names, *served.aliases]
        return json_response({"object": "list", "data": list(map(describe, names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(describe(name or served.resolve(None)))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if failures := served.failures():
            raise ApiError(503, failures[0])
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        return page_response()

    @app.get("/page/progress/{request_id}", include_in_schema=False)
    async def page_progress(request_id: str) -> Response:
        return json_response({**reports.get(request_id, {})})

    @app.post("/page/markdown", include_in_schema=False)
    async def page_markdown(body: MarkdownRequest) -> Response:
        return json_response(await in_thread(tree_of, body.text))

    return app
