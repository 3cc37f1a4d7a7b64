"""A checkpoint's tokenizer, and the means of keeping users' text from acting as control tokens."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from inlaid import notices
from inlaid.documents import doctags
from inlaid.errors import CheckpointError, one_line
from inlaid.prompt.values import well_formed
from inlaid.weights import Checkpoint

# A Unicode noncharacter, reserved for uses like this one. Inside a control token it spoils the
# match; the tokenizer then drops it, and spells the token out as ordinary text.
BREAK = "\ufdd0"
# Controls and noncharacters, for which a vocabulary may have no token.
_UNUSUAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe\uffff]")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, placeholders: Iterable[str] = ()) -> None:
        self._checkpoint = checkpoint
        self._inner = inner = _read(checkpoint)
        inner.no_truncation()
        inner.no_padding()
        self._dropped: dict[str, bool] = {}  # By character.
        self.size = inner.get_vocab_size()

        self.named_tokens = _named_tokens(checkpoint, inner)

        special = [token for token in inner.get_added_tokens_decoder().values() if token.special]
        self._drop_breaks(after_normalizing=any(token.normalized for token in special))
        # Some special tokens are the model's content, and count as ordinary text.
        content = doctags.tags_among({token.content for token in special})
        self.has_doctags = bool(content) or self.id_of(doctags.ROOT) is not None
        controls = {token.content for token in special} - content
        self._control_ids = {self.id_of(text) for text in controls}
        controls |= set(placeholders)
        controls = {text for text in controls if len(text) > 1}
        self._control = re.compile("|".join(map(re.escape, sorted(controls))) or "(?!)")
        self._beginnings = {text[:end] for text in controls for end in range(1, len(text))}
        self._longest_control = max(map(len, controls), default=0)

    def screen(self, text: str) -> str:
        """A caller's `text` as valid Unicode, with a warning for characters that get no token."""
        if lost := [c for c in sorted(set(_UNUSUAL.findall(text))) if self._drops(c)]:
            names = ", ".join(f"U+{ord(character):04X}" for character in lost)
            notices.warn(
                f"the text holds {names}, which this model has no token for and cannot see"
            )
        return well_formed(text)

    def escape(self, text: str) -> str:
        """`text`, such that no part of it becomes a control token, whatever follows it."""
        text = self.screen(text)
        # A token may begin inside another, where one pass would step over it.
        while (broken := self._control.sub(lambda m: m[0][0] + BREAK + m[0][1:], text)) != text:
            text = broken
        body = text.rstrip()  # Templates trim.
        if any(body[-size:] in self._beginnings for size in range(1, self._longest_control)):
            return body + BREAK + text[len(body) :]
        return text

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """The ids of `text`. `framed` adds the special tokens around it, such as BOS."""
        return self.encode_marked(text, (), framed=framed)[0]

    def encode_marked(
        self, text: str, marks: Sequence[int], *, framed: bool = False
    ) -> tuple[list[int], list[int]]:
        """The ids, and the index of the token that holds each of the characters `marks`."""
        # Only the batch call lets other threads run meanwhile.
        (encoding,) = self._inner.encode_batch([well_formed(text)], add_special_tokens=framed)
        if not marks:
            return encoding.ids, []
        starts = sorted(
            (start, i) for i, (start, end) in enumerate(encoding.offsets) if end > start
        )
        holders = [starts[bisect_right(starts, (mark, len(encoding))) - 1][1] for mark in marks]
        return encoding.ids, holders

    def encode_cut(self, texts: Sequence[str], limit: int) -> tuple[tokenizers.Encoding, bool]:
        """A caller's text or pair of texts, framed, in at most `limit` tokens; and whether any
        were cut. Of a pair the longer is cut first, as in transformers."""
        room = limit - self._inner.num_special_tokens_to_add(len(texts) > 1)
        parts = [self._encode_start(text, limit) for text in texts]
        is_cut = sum(map(len, parts)) > room
        for index, part in enumerate(sorted(parts, key=len)):
            part.truncate(room // (len(parts) - index))
            room -= len(part)
        return self._inner.post_process(parts[0], parts[1] if parts[1:] else None), is_cut

    def _encode_start(self, text: str, tokens: int) -> tokenizers.Encoding:
        """All of `text`, or enough that what follows cannot change its first `tokens`."""
        size = 16 * tokens
        while True:
            (start,) = self._inner.encode_batch(
                [self.escape(text[:size])], add_special_tokens=False
            )
            if size >= len(text) or len(start) > 2 * tokens:
                return start
            size *= 2

    def decode(self, token_ids: Sequence[int], keep_controls: bool = False) -> str:
        kept = token_ids if keep_controls else [i for i in token_ids if i not in self._control_ids]
        return self._inner.decode(kept, skip_special_tokens=False)

    def to_json(self) -> str:
        """The checkpoint's own tokenizer as JSON, without the handling of `BREAK`."""
        return _read(self._checkpoint).to_str()

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def token_of(self, token_id: int) -> str | None:
        return self._inner.id_to_token(token_id)

    def _drops(self, character: str) -> bool:
        if character not in self._dropped:
            self._dropped[character] = character not in self.decode(self.encode(f"a{character}a"))
        return self._dropped[character]

    def _drop_breaks(self, after_normalizing: bool) -> None:
        """Makes the tokenizer remove each `BREAK` just after it has matched control tokens."""
        inner = self._inner
        if after_normalizing:
            steps = [pre_tokenizers.Split(BREAK, "removed"), inner.pre_tokenizer]
            inner.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
        else:
            steps = [normalizers.Replace(BREAK, ""), inner.normalizer]
            inner.normalizer = normalizers.Sequence([s for s in steps if s is not None])


def _named_tokens(checkpoint: Checkpoint, inner: tokenizers.Tokenizer) -> dict[str, str]:
    """The texts of `bos_token`, `eos_token` and the like.

    A token is given as text, as an object with its `content`, or by mistake as its id. Anything
    else, such as null or `{}`, names none. Older checkpoints use `special_tokens_map.json`.
    """
    given = checkpoint.read_json("tokenizer_config.json")
    if not all(name in given and given[name] != {} for name in ("bos_token", "eos_token")):
        with suppress(CheckpointError):  # The model runs without it.
            older = checkpoint.read_json("special_tokens_map.json")
            given = older | {name: token for name, token in given.items() if token != {}}
    named: dict[str, str] = {}
    for name, token in given.items():
        if isinstance(token, dict):
            token = token.get("content")
        if type(token) is int and 0 <= token < inner.get_vocab_size():
            token = inner.id_to_token(token)
        if name.endswith("_token") and isinstance(token, str):
            named[name] = token
    return named


def _read(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    if not checkpoint.find("tokenizer.json") and checkpoint.find("tokenizer.model"):
        from inlaid.prompt.sentencepiece import from_sentencepiece  # Few models need protobuf.

        return from_sentencepiece(checkpoint)
    path = checkpoint.require("tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise checkpoint.unreadable(path.name, one_line(error)) from None
