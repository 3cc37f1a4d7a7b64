"""Prompts for a text or a pair of texts, as sentence-transformers makes and cuts them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from inlaid import notices
from inlaid.errors import InputError
from inlaid.models.bert.config import BertConfig
from inlaid.models.family import Embedding, Pooling, Role
from inlaid.models.stages import SETTINGS, pooling_modes, pooling_settings, stages_of
from inlaid.prompt import Part, Prompt, PromptBuilder
from inlaid.weights import Checkpoint
from inlaid.weights.settings import section

# By a mode's first word. `mean_sqrt_len_tokens` is the mean, once it has been scaled to length 1.
POOLINGS: dict[str, Pooling] = {"cls": "first", "lasttoken": "last", "max": "max", "mean": "mean"}
PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus"), None: ()}


class SentenceEmbedding(Embedding):
    """A task is the name of one of the checkpoint's prompts."""

    cuts_text = True

    def __init__(self, checkpoint: Checkpoint, config: BertConfig) -> None:
        self._config, settings = config, checkpoint.read_json(SETTINGS)
        self._prefixes = section(settings, "prompts")
        self._default = self._prefixes.get(settings.get("default_prompt_name") or "", "")
        pooling = pooling_settings(checkpoint, dict(stages_of(checkpoint)))
        mode, *others = pooling_modes(pooling) or ["mean"]
        if others or (kind := mode.partition("_")[0]) not in POOLINGS:
            raise ValueError(f"it pools by {[mode, *others]}, which is not supported")
        self.pooling = POOLINGS[kind]
        self._pools_prefix = pooling.get("include_prompt", True)

    def check_task(self, task: str | None) -> None:
        if task is not None and task not in [*self._prefixes]:
            known = ", ".join(self._prefixes) or "none"
            raise InputError(f"this model has no task {task!r:.40}; it has: {known}")

    def prompt(
        self, prompts: PromptBuilder, parts: Sequence[Part], task: str | None, role: Role | None
    ) -> Prompt:
        names = [task] if task else [n for n in PROMPT_NAMES[role] if self._prefixes.get(n)]
        prefix = self._prefixes[names[0]] if names else self._default
        prompt = _prompt(prompts, self._config, [prefix + "".join(map(str, parts))])
        if self._pools_prefix or not prefix:
            return prompt
        framed = _prompt(prompts, self._config, [prefix]).token_ids
        return replace(prompt, pool_from=min(len(framed), len(prompt.token_ids)) - 1)


class CrossEncoding:
    pooling: Pooling = "first"

    def __init__(self, checkpoint: Checkpoint, config: BertConfig) -> None:
        self._config = config
        stated = (
            checkpoint.read_json(SETTINGS).get("activation_fn")
            or section(checkpoint.config, "sentence_transformers").get("activation_fn")
            or checkpoint.config.get("sbert_ce_default_activation_function")
        )
        if (name := (stated or "Sigmoid").rpartition(".")[2]) not in ("Identity", "Sigmoid"):
            raise ValueError(f"its scores have the activation {name}, which is not supported")
        self.gives_logits = name == "Identity"

    def prompt(self, prompts: PromptBuilder, query: str, document: str) -> Prompt:
        return _prompt(prompts, self._config, [query, document])


def _prompt(prompts: PromptBuilder, config: BertConfig, texts: list[str]) -> Prompt:
    texts = [text.strip().lower() if config.lowers_case else text.strip() for text in texts]
    encoding, is_cut = prompts.tokenizer.encode_cut(texts, prompts.context)
    if is_cut:
        notices.warn(
            f"is longer than the model's {prompts.context:,} tokens, so its end is left out; "
            "split it into passages"
        )
    places = config.first_position + np.arange(len(encoding))
    types = np.minimum(encoding.type_ids, max(0, config.token_types - 1))
    return replace(prompts.finish(encoding.ids, []), positions=np.stack([places, types], 1))
