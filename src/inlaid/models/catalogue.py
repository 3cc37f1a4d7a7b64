"""The models that we recommend, and what is known of each before it is fetched."""

from typing import NamedTuple

from inlaid.models import defaults


class Listing(NamedTuple):
    job: str
    abilities: tuple[str, ...]
    inputs: tuple[str, ...]
    download: int  # In MiB.
    memory: int  # The least that it runs in, in MiB, at the default precision on a CPU.
    has_run: bool = True  # On its real weights.


_TALKS, _SEES = ("chat", "generate"), ("text", "image", "video")

RECOMMENDED = {
    defaults.CHAT_MODEL: Listing("pictures and video", _TALKS, _SEES, 983, 435),
    "ibm-granite/granite-3.1-1b-a400m-instruct": Listing(
        "text and tools", _TALKS, ("text",), 2550, 2129
    ),
    defaults.READ_MODEL: Listing("documents", (*_TALKS, "read"), _SEES, 500, 477),
    defaults.TRANSCRIBE_MODEL: Listing("transcripts", ("transcribe",), ("text", "audio"), 281, 237),
    defaults.EMBED_MODEL: Listing("picture search", ("embed",), _SEES, 778, 237),
    defaults.TEXT_MODEL: Listing("text search", ("embed",), ("text",), 87, 44),
    defaults.RERANK_MODEL: Listing("reranking", ("rerank",), ("text",), 87, 45),
    "Qwen/Qwen3.5-2B": Listing("better answers", _TALKS, _SEES, 4340, 3830, has_run=False),
    "google/gemma-4-E2B-it": Listing(
        "better answers, sound", _TALKS, (*_SEES, "audio"), 9770, 4297, has_run=False
    ),
}
ALSO_RUN = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
