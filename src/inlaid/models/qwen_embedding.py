"""Qwen3-Embedding, and how its checkpoints and Qwen3-VL-Embedding's are told from chat models."""

from collections.abc import Sequence

from inlaid.errors import InputError
from inlaid.models.family import Embedding, Role
from inlaid.models.stages import SETTINGS, pooling_modes, pooling_settings, require_among, stages_of
from inlaid.prompt import Part, Prompt, PromptBuilder
from inlaid.weights import Checkpoint

WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"


def only_embeds(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint has sentence-transformers' files, or was saved without a head."""
    stages = dict(stages_of(checkpoint))
    if stages and "Pooling" not in stages:  # A reranker, which needs its head.
        return False
    require_among(stages, "Transformer", "Pooling", "Normalize")
    pooling = pooling_settings(checkpoint, stages)
    if (modes := pooling_modes(pooling)) not in ([], ["lasttoken"]):
        raise ValueError(f"it pools by {modes}, and only lasttoken is supported")
    classes = checkpoint.config.get("architectures") or ()
    bare = any(name.endswith(("Model", "ForEmbedding")) for name in classes)
    return bool(stages or pooling or bare or checkpoint.find(SETTINGS))


def in_body(name: str, headless: bool) -> str | None:
    """A tensor's name as it is in a checkpoint with a head, or None for a head that is not used."""
    if name.startswith("lm_head."):
        return None if headless else name
    return name if name.startswith("model.") else f"model.{name}"


class Instructed(Embedding):
    """A task is any sentence that says what the vector is for. Documents go without it."""

    def check_task(self, task: str | None) -> None:
        if not isinstance(task, str | None):
            raise InputError(f"task must be an instruction in words, not {task!r:.40}")

    @staticmethod
    def instruction(prompts: PromptBuilder, task: str | None, role: Role | None) -> str:
        prompts.check_characters(len(task or ""))
        return task.strip() if task and role != "document" else ""


class TextEmbedding(Instructed):
    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.read_json(SETTINGS).get("prompts") or {}
        self._prefixes: dict[str | None, str] = {
            "query": stored.get("query") or _query_prefix(WEB_SEARCH),
            "document": stored.get("document") or "",
            None: "",
        }

    def prompt(
        self, prompts: PromptBuilder, parts: Sequence[Part], task: str | None, role: Role | None
    ) -> Prompt:
        """The prefix and the text. The tokenizer appends the token that is pooled."""
        instruction = self.instruction(prompts, task, role)
        prefix = _query_prefix(instruction) if instruction else self._prefixes[role]
        return prompts.from_raw(prompts.tokenizer.escape(prefix + "".join(map(str, parts))), [])


def _query_prefix(instruction: str) -> str:
    return f"Instruct: {instruction}\nQuery:"
