"""A checkpoint's tokenizer, and the means of keeping users' text from acting as control tokens."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from inlaid.errors import InputError, one_line
from inlaid.weights import Checkpoint

# A Unicode noncharacter, reserved for uses like this one. Inside a control token it spoils the
# match; the tokenizer then drops it, and spells the token out as ordinary text.
BREAK = "\ufdd0"


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, placeholders: Iterable[str] = ()) -> None:
        self._checkpoint = checkpoint
        self._inner = inner = _read(checkpoint)
        inner.no_truncation()
        inner.no_padding()
        self.size = inner.get_vocab_size()

        config = checkpoint.read_json("tokenizer_config.json")
        self.named_tokens: dict[str, str] = {  # bos_token, eos_token...
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

        special = [token for token in inner.get_added_tokens_decoder().values() if token.special]
        self._drop_breaks(after_normalizing=any(token.normalized for token in special))
        controls = {token.content for token in special} | set(placeholders)
        controls = {text for text in controls if len(text) > 1}
        self._control = re.compile("|".join(map(re.escape, sorted(controls))) or "(?!)")
        self._beginnings = {text[:end] for text in controls for end in range(1, len(text))}
        self._longest_control = max(map(len, controls), default=0)

    def escape(self, text: str) -> str:
        """`text`, such that no part of it becomes a control token, whatever follows it."""
        # A token may begin inside another, where one pass would step over it.
        while (broken := self._control.sub(lambda m: m[0][0] + BREAK + m[0][1:], text)) != text:
            text = broken
        body = text.rstrip()  # Templates trim.
        if any(body[-size:] in self._beginnings for size in range(1, self._longest_control)):
            return body + BREAK + text[len(body) :]
        return text

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """If `framed`, with the tokens that the checkpoint puts around a text, such as BOS."""
        return self.encode_marked(text, (), framed=framed)[0]

    def encode_marked(
        self, text: str, marks: Sequence[int], *, framed: bool = False
    ) -> tuple[list[int], list[int]]:
        """The ids, and the index of the token that holds each of the characters `marks`."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text holds {text[error.start]!a}, which is not valid Unicode; is it UTF-8?"
            ) from None
        # Only the batch call lets other threads run meanwhile.
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=framed)
        if not marks:
            return encoding.ids, []
        starts = sorted(
            (start, i) for i, (start, end) in enumerate(encoding.offsets) if end > start
        )
        holders = [starts[bisect_right(starts, (mark, len(encoding))) - 1][1] for mark in marks]
        return encoding.ids, holders

    def decode(self, token_ids: Sequence[int], keep_controls: bool = False) -> str:
        return self._inner.decode(token_ids, skip_special_tokens=not keep_controls)

    def to_json(self) -> str:
        """As the checkpoint has it, knowing nothing of `BREAK`."""
        return _read(self._checkpoint).to_str()

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def token_of(self, token_id: int) -> str | None:
        return self._inner.id_to_token(token_id)

    def _drop_breaks(self, after_normalizing: bool) -> None:
        """Drop them just after control tokens have been matched."""
        inner = self._inner
        if after_normalizing:
            steps = [pre_tokenizers.Split(BREAK, "removed"), inner.pre_tokenizer]
            inner.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
        else:
            steps = [normalizers.Replace(BREAK, ""), inner.normalizer]
            inner.normalizer = normalizers.Sequence([s for s in steps if s is not None])


def _read(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    if not checkpoint.find("tokenizer.json") and checkpoint.find("tokenizer.model"):
        from inlaid.prompt.sentencepiece import from_sentencepiece  # Few models need protobuf.

        return from_sentencepiece(checkpoint)
    path = checkpoint.require("tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise checkpoint.unreadable(path.name, one_line(error)) from None
