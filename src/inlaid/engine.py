"""The public engines."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inlaid.config import EngineConfig
from inlaid.config.adapters import LoraOption
from inlaid.core import client
from inlaid.media import Audio, Document, Image, Media, Video
from inlaid.media.source import Source
from inlaid.media.speech import Speech
from inlaid.models import Role
from inlaid.models.family import SpeechParams, TranscriptionParams
from inlaid.prompt import ChatInput, Tool, ToolChoice, read_tools
from inlaid.results import Delta, Page, Reading, Reply, Segment, Transcript
from inlaid.tasks import generation
from inlaid.tasks import read as reading
from inlaid.tasks.chat import prepare_chat, prepare_completion
from inlaid.tasks.embed import Embedder, EmbedInput
from inlaid.tasks.generation import Job, Request
from inlaid.tasks.rerank import rerank
from inlaid.tasks.service import Service
from inlaid.tasks.speak import SpeechJob
from inlaid.tasks.transcribe import Transcription, transcribe


class _Loaded:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        memory: int | str | None = None,
        processor_options: Mapping[str, Any] | None = None,
        lora: LoraOption = None,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        speculate: bool = True,
        kv_precision: str = "auto",
    ) -> None:
        """Load a model from a folder, or by its id on the Hugging Face Hub.

        Args:
            precision: `auto`, `int4`, `int8`, `int16`, `bf16` or `fp32`.
            device: `auto`, or a torch device.
            threads: by default, one for each physical core that the process may use.
            memory: the budget for weights and caches, in bytes or as text such as `"4GiB"`.
            processor_options: changes to preprocessing, by the reference processor's names.
            lora: an adapter to merge, or `{name: path}` for calls to choose from by `adapter`.
            tensor_parallel: how many processes divide each layer of the decoder.
            pipeline_parallel: how many divide its layers, for each of those.
            speculate: whether a step also checks drafted tokens. Answers are the same either way.
            kv_precision: of cached keys and values: `auto`, `int8`, `int16`, `bf16` or `fp32`.
        """
        options = precision, device, threads, memory, processor_options, lora
        degrees = tensor_parallel, pipeline_parallel
        self._service = Service(
            EngineConfig(model, *options, *degrees, speculate=speculate, kv_precision=kv_precision)
        )
        self._core = self._service.core
        # A collection can happen on any thread, under any lock, so it must not wait for ever.
        weakref.finalize(self, self._core.close, seconds=2)

    def close(self) -> None:
        """Free the model. Calls that are still under way raise `InlaidError`."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare_chat(
        self,
        input: ChatInput,
        tools: Sequence[Tool] | None,
        tool_choice: ToolChoice,
        template_options: Mapping[str, Any] | None,
        adapter: str | None,
        continues: bool,
        sampling: Mapping[str, Any],
    ) -> Job:
        offered = read_tools(tools, tool_choice)
        return prepare_chat(
            self._service, input, offered, template_options, sampling, adapter, continues
        )


class Engine(_Loaded):
    """A model, ready to answer. Calls from several threads are batched together."""

    def chat(
        self,
        input: ChatInput,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        continue_final_message: bool = False,
        **sampling: Any,
    ) -> Reply:
        """Answer a string, one message as a list of strings and media, or OpenAI messages.

        With `continue_final_message`, the reply is the rest of a last assistant message.
        """
        options = tools, tool_choice, template_options, adapter, continue_final_message
        job = self._prepare_chat(input, *options, sampling)
        return generation.reply(self._core, job)

    def stream(
        self,
        input: ChatInput,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        continue_final_message: bool = False,
        **sampling: Any,
    ) -> Generator[Delta]:
        """As `chat`, a token at a time. Closing the generator cancels the request."""
        options = tools, tool_choice, template_options, adapter, continue_final_message
        job = self._prepare_chat(input, *options, sampling)
        yield from generation.stream(self._core, job)

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        media: Sequence[Media] = (),
        embeds: ArrayLike | None = None,
        adapter: str | None = None,
        **sampling: Any,
    ) -> Reply:
        """Continue text or token ids as they are, without a template.

        Each item of `media` has its placeholder in the prompt, once or already expanded.
        Or `embeds` is the whole prompt, as an `[n, width]` or `[1, n, width]` array.
        """
        job = prepare_completion(self._service, prompt, media, embeds, sampling, adapter)
        return generation.reply(self._core, job)

    def embed(
        self,
        inputs: Iterable[EmbedInput],
        *,
        task: str | None = None,
        role: Role | None = None,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """A row of unit length for each input: a string, a media item, or a list of both.

        `role` is `query` or `document`. With `dimensions`, rows are cut before they are scaled.
        """
        return Embedder(self._service, task, role, dimensions).all(inputs).values

    def rerank(self, query: str, documents: Iterable[str]) -> NDArray[np.float32]:
        """A score for each document, in their order. The higher, the better it fits the query."""
        return rerank(self._service, query, documents)

    def transcribe(
        self,
        audio: Audio | Video | Source,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str = "",
        words: bool = False,
    ) -> Transcript:
        """Write down a recording of any length, or with `translate` its meaning in English.

        `language` is detected unless given. `prompt` names words and spellings to expect. With
        `words`, each segment has the times of its words.
        """
        params = TranscriptionParams(language, translate, prompt, words=words)
        return transcribe(self._service, audio, params)

    def transcribe_stream(
        self,
        audio: Audio | Video | Source,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str = "",
        words: bool = False,
    ) -> Generator[Segment]:
        """As `transcribe`, a segment at a time. Closing the generator cancels the rest."""
        params = TranscriptionParams(language, translate, prompt, words=words)
        yield from Transcription(self._service, audio, params).segments()

    def read(self, document: Document | Image | Source) -> Reading:
        """Turn a PDF, a TIFF or a picture into Markdown, text and blocks."""
        return reading.read(self._service, document)

    def read_stream(self, document: Document | Image | Source) -> Generator[Page]:
        """As `read`, a page at a time. Closing the generator cancels the rest."""
        yield from reading.pages(self._service, document)

    def speak(
        self,
        text: str,
        *,
        voice: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        thinker_states: ArrayLike | None = None,
    ) -> Speech:
        """Say a text. `voice` is a voice file, or a name in the voices folder.

        `thinker_states` are rows from the model that wrote the text, if there was one.
        """
        return SpeechJob(self._service, SpeechParams(text, voice, seed, thinker_states)).whole()

    def speak_stream(
        self,
        text: str,
        *,
        voice: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        thinker_states: ArrayLike | None = None,
    ) -> Generator[Speech]:
        """As `speak`, a sentence at a time. Closing the generator cancels the rest."""
        params = SpeechParams(text, voice, seed, thinker_states)
        yield from SpeechJob(self._service, params).pieces()


class AsyncEngine(_Loaded):
    """`Engine`'s calls, awaited. Media is decoded off the event loop; cancelling a call ends it."""

    async def chat(
        self,
        input: ChatInput,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        continue_final_message: bool = False,
        **sampling: Any,
    ) -> Reply:
        options = tools, tool_choice, template_options, adapter, continue_final_message
        job = await client.in_thread(self._prepare_chat, input, *options, sampling)
        (reply,) = await generation.replies_async(self._core, [Request(job)])
        return reply

    async def stream(
        self,
        input: ChatInput,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        template_options: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        continue_final_message: bool = False,
        **sampling: Any,
    ) -> AsyncGenerator[Delta]:
        options = tools, tool_choice, template_options, adapter, continue_final_message
        job = await client.in_thread(self._prepare_chat, input, *options, sampling)
        async with aclosing(generation.deltas_async(self._core, job)) as deltas:
            async for delta in deltas:
                yield delta

    async def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        media: Sequence[Media] = (),
        embeds: ArrayLike | None = None,
        adapter: str | None = None,
        **sampling: Any,
    ) -> Reply:
        job = await client.in_thread(
            prepare_completion, self._service, prompt, media, embeds, sampling, adapter
        )
        (reply,) = await generation.replies_async(self._core, [Request(job)])
        return reply

    async def embed(
        self,
        inputs: Iterable[EmbedInput],
        *,
        task: str | None = None,
        role: Role | None = None,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        embedder = Embedder(self._service, task, role, dimensions)
        return (await client.in_thread(embedder.all, inputs)).values

    async def rerank(self, query: str, documents: Iterable[str]) -> NDArray[np.float32]:
        return await client.in_thread(rerank, self._service, query, documents)

    async def transcribe(
        self,
        audio: Audio | Video | Source,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str = "",
        words: bool = False,
    ) -> Transcript:
        params = TranscriptionParams(language, translate, prompt, words=words)
        return await client.in_thread(transcribe, self._service, audio, params)

    async def transcribe_stream(
        self,
        audio: Audio | Video | Source,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str = "",
        words: bool = False,
    ) -> AsyncGenerator[Segment]:
        params = TranscriptionParams(language, translate, prompt, words=words)
        heard = Transcription(self._service, audio, params).segments()
        async with aclosing(client.each_in_thread(heard)) as segments:
            async for segment in segments:
                yield segment

    async def read(self, document: Document | Image | Source) -> Reading:
        return await client.in_thread(reading.read, self._service, document)

    async def read_stream(self, document: Document | Image | Source) -> AsyncGenerator[Page]:
        async with aclosing(client.each_in_thread(reading.pages(self._service, document))) as pages:
            async for page in pages:
                yield page

    async def speak(
        self,
        text: str,
        *,
        voice: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        thinker_states: ArrayLike | None = None,
    ) -> Speech:
        params = SpeechParams(text, voice, seed, thinker_states)
        job = await client.in_thread(SpeechJob, self._service, params)
        return await client.in_thread(job.whole)

    async def speak_stream(
        self,
        text: str,
        *,
        voice: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        thinker_states: ArrayLike | None = None,
    ) -> AsyncGenerator[Speech]:
        params = SpeechParams(text, voice, seed, thinker_states)
        job = await client.in_thread(SpeechJob, self._service, params)
        async with aclosing(client.each_in_thread(job.pieces())) as pieces:
            async for piece in pieces:
                yield piece

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
