"""BERT, RoBERTa, XLM-RoBERTa and MPNet: text to vectors, or pairs of texts to scores."""

from collections.abc import Mapping
from typing import Any, ClassVar

from inlaid.models.bert.config import BertConfig
from inlaid.models.bert.encoder import TextEncoder
from inlaid.models.bert.heads import classifier, dense_stages
from inlaid.models.bert.prompts import CrossEncoding, SentenceEmbedding
from inlaid.models.family import Family
from inlaid.models.model import Model
from inlaid.weights import Checkpoint, Weights


class Bert(Family):
    renamed: ClassVar[Mapping[str, str]] = {
        r"^(bert|roberta|mpnet)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"\.attention\.(self|attn)\.([qkv])\w*\.": r".attention.\2_proj.",
        r"\.attention\.(output\.dense|attn\.o)\.": ".attention.o_proj.",
        r"\.attention\.output\.": ".attention.",
        r"^classifier\.dense\.": "pooler.dense.",
        r"^classifier\.out_proj\.": "classifier.",
    }

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.config = BertConfig.read(checkpoint)
        self._stages = dense_stages(checkpoint, self.config.text.width)
        if self.config.is_classifier:
            self.reranking = CrossEncoding(checkpoint, self.config)
        else:
            self.embedding = SentenceEmbedding(checkpoint, self.config)
            self.embedding.width = len(self._stages[-1].bias) if self._stages else None

    def build(self, weights: Weights) -> Model:
        own = weights.part("decoder")
        head = classifier(own, self.config.text.width) if self.reranking else self._stages
        return Model(TextEncoder(own, self.config, head))

    def rename(self, name: str) -> str | None:
        """Skips stored ranges, and the heads of pretraining."""
        new = super().rename(name) or ""
        unused = ("cls.", "lm_head.") if self.reranking else ("cls.", "lm_head.", "pooler.")
        return None if new.endswith("_ids") or new.startswith(unused) else new
