"""The sizes of an encoder, and how its architectures differ."""

from dataclasses import dataclass

from inlaid.layers.activations import activation_named
from inlaid.layers.decoder import AttentionConfig, DecoderConfig
from inlaid.weights import Checkpoint
from inlaid.weights.settings import with_defaults

DEFAULTS = {
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "pad_token_id": 1,
    "position_embedding_type": "absolute",
    "relative_attention_num_buckets": 32,
    "type_vocab_size": 2,
}


@dataclass(frozen=True)
class BertConfig:
    text: DecoderConfig  # Its context is the length to which a text is cut.
    positions: int
    first_position: int  # All but BERT count from after the padding token.
    token_types: int
    buckets: int  # Of MPNet's bias by distance.
    is_classifier: bool
    lowers_case: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "BertConfig":
        config = with_defaults(checkpoint.config, DEFAULTS)
        kind = config["model_type"]
        width, heads = config["hidden_size"], config["num_attention_heads"]
        if config["position_embedding_type"] != "absolute" or config.get("is_decoder"):
            raise ValueError("only encoders with absolute positions are supported")
        if width % heads:
            raise ValueError(f"a width of {width} does not divide into {heads} heads")
        classes = config.get("architectures") or ()
        is_classifier = any(name.endswith("ForSequenceClassification") for name in classes)
        labels = len(config.get("id2label") or ()) or 2  # transformers' default.
        if is_classifier and labels != 1:
            raise ValueError(f"it sorts texts into {labels} classes, and a reranker has one score")

        positions = config["max_position_embeddings"]
        first = 0 if kind == "bert" else config["pad_token_id"] + 1
        stage = checkpoint.read_json("sentence_bert_config.json")
        stated = checkpoint.read_json("tokenizer_config.json").get("model_max_length")
        text = DecoderConfig(
            vocab_size=config["vocab_size"],
            context=int(min(stage.get("max_seq_length") or stated or positions, positions - first)),
            width=width,
            mlp_width=config["intermediate_size"],
            attention=[AttentionConfig(heads, heads, width // heads)] * config["num_hidden_layers"],
            positional=lambda positions: (),
            eps=config["layer_norm_eps"],
            activation=activation_named(config["hidden_act"]),
            causal=False,
        )
        return cls(
            text,
            positions,
            first,
            token_types=0 if kind == "mpnet" else config["type_vocab_size"],
            buckets=config["relative_attention_num_buckets"] if kind == "mpnet" else 0,
            is_classifier=is_classifier,
            lowers_case=stage.get("do_lower_case") is True,
        )
