"""Builds the tokenizer of a checkpoint that has only SentencePiece's `tokenizer.model`.

It follows transformers' slow tokenizers: the text is cut at added tokens, and SentencePiece
encodes each stretch between them. Unlike SentencePiece, it normalizes user-defined symbols too.
"""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from inlaid.errors import one_line
from inlaid.prompt.sentencepiece_schema import ModelProto, Piece, Trainer
from inlaid.weights import Checkpoint

SPACE = "\u2581"


def from_sentencepiece(checkpoint: Checkpoint) -> Tokenizer:
    path = checkpoint.require("tokenizer.model")
    config = checkpoint.read_json("special_tokens_map.json")
    config |= checkpoint.read_json("tokenizer_config.json")
    try:
        proto = ModelProto.FromString(path.read_bytes())
        if not proto.HasField("normalizer_spec"):  # The last field, lost if the file is cut short.
            raise ValueError("it is not a whole SentencePiece model")
        added = _added_tokens(proto, config, checkpoint.read_json("added_tokens.json"))
        return _assemble(proto, config, added)
    except (DecodeError, LookupError, OSError, TypeError, ValueError) as error:
        raise checkpoint.unreadable(path.name, one_line(error)) from None


def _added_tokens(
    proto: Any, config: Mapping[str, Any], appended: Mapping[str, int]
) -> dict[int, AddedToken]:
    """The added tokens by id. `appended` is the `added_tokens.json` of older checkpoints."""
    named = [token for name, token in config.items() if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        listed = config.get(name) or []
        named += listed.values() if isinstance(listed, Mapping) else listed
    special = set(map(_text_of, named))

    entries: dict[int, Mapping[str, Any]] = {
        index: {"content": piece.piece, "special": True}
        for index, piece in enumerate(proto.pieces)
        if piece.type in (Piece.CONTROL, Piece.UNKNOWN) or piece.piece in special
    }
    entries |= {index: {"content": text} for text, index in appended.items()}
    entries |= {int(i): entry for i, entry in config.get("added_tokens_decoder", {}).items()}
    return {
        index: AddedToken(
            entry["content"],
            special=entry.get("special", False) or entry["content"] in special,
            normalized=False,
            **{flag: entry.get(flag, False) for flag in ("lstrip", "rstrip", "single_word")},
        )
        for index, entry in sorted(entries.items())
    }


def _assemble(proto: Any, config: Mapping[str, Any], added: Mapping[int, AddedToken]) -> Tokenizer:
    model, splits = _model(proto, added)
    tokenizer, spec = Tokenizer(model), proto.normalizer_spec
    # A space goes before each stretch of text; if not `legacy`, before the first only.
    legacy = config.get("legacy") is not False
    spaced = spec.add_dummy_prefix and (legacy or config.get("add_prefix_space") is not False)

    cleaning: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        cleaning.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        cleaning.append(normalizers.Replace(Regex(r"\A +| (?= |\z)"), ""))
    if spaced and legacy:
        cleaning.append(normalizers.Prepend(SPACE))
    elif spaced:
        splits.insert(0, pre_tokenizers.Metaspace(SPACE, "first", split=False))
    tokenizer.normalizer = normalizers.Sequence([*cleaning, normalizers.Replace(" ", SPACE)])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)

    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(decoding + [decoders.Strip(" ", 1)] * spaced)
    tokenizer.add_tokens(list(added.values()))
    tokenizer.post_processor = _framing(tokenizer, config)
    return tokenizer


def _model(
    proto: Any, added: Mapping[int, AddedToken]
) -> tuple[models.Model, list[pre_tokenizers.PreTokenizer]]:
    """The BPE or unigram model, with added tokens at their ids, and its pre-tokenizers."""
    trainer = proto.trainer_spec
    if trainer.model_type not in (Trainer.BPE, Trainer.UNIGRAM):
        raise ValueError("only BPE and unigram models are supported")
    if trainer.treat_whitespace_as_suffix:
        raise ValueError("treat_whitespace_as_suffix is not supported")
    texts = {index: piece.piece for index, piece in enumerate(proto.pieces)}
    texts |= {index: token.content for index, token in added.items()}
    kept = [piece for index, piece in enumerate(proto.pieces) if piece.piece == texts[index]]
    scores = {piece.piece: piece.score for piece in kept if piece.type == Piece.NORMAL}
    symbols = {piece.piece for piece in kept if piece.type == Piece.USER_DEFINED}
    symbols -= {token.content for token in added.values()}

    model: models.Model
    if trainer.model_type == Trainer.BPE:
        model = models.BPE(
            {text: index for index, text in texts.items()},
            _merges(scores),
            unk_token=texts[trainer.unk_id],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(symbols),  # No merges lead to them.
        )
        start, end = r"\A", r"\z"  # It looks up whole stretches only.
    else:
        listed = (texts.get(index, "") for index in range(max(texts) + 1))
        vocabulary = [(text, scores.get(text, 0.0)) for text in listed]
        model = models.Unigram(vocabulary, trainer.unk_id, trainer.byte_fallback)
        start = end = ""

    splits: list[pre_tokenizers.PreTokenizer] = []
    if symbols:  # Each stands whole wherever it occurs, and the longest wins.
        choices = map(re.escape, sorted(symbols, key=lambda symbol: (-len(symbol), symbol)))
        splits.append(pre_tokenizers.Split(Regex("|".join(choices)), "isolated"))
    if symbols or trainer.model_type == Trainer.UNIGRAM:
        # Text that only spells a control or byte token is cut after its first character.
        reserved = "|".join(map(re.escape, sorted({*texts.values()} - {*scores, *symbols})))
        spelling = Regex(f"{start}(?=(?:{reserved}){end}).")
        splits.append(pre_tokenizers.Split(spelling, "merged_with_previous"))
    return model, splits


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """BPE merges in SentencePiece's order: the best piece first, and the leftmost in a tie. Ties
    occur in runs of one character, where the leftmost pair has the longest left half."""
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))


def _framing(tokenizer: Tokenizer, config: Mapping[str, Any]) -> processors.PostProcessor:
    def ends(name: str, default: str, wanted: bool) -> list[tuple[str, int]]:
        token_id = tokenizer.token_to_id(_text_of(config.get(name)) or default)
        return (
            [(name, token_id)] if config.get(f"add_{name}", wanted) and token_id is not None else []
        )

    adds_bos = str(config.get("tokenizer_class")).startswith("Llama")  # That class's default.
    before, after = ends("bos_token", "<s>", adds_bos), ends("eos_token", "</s>", False)
    order = [*dict(before), "$A", *dict(after)]
    return processors.TemplateProcessing(single=order, special_tokens=before + after)


def _text_of(token: object) -> str | None:
    text = token.get("content") if isinstance(token, Mapping) else token
    return text if isinstance(text, str) else None
