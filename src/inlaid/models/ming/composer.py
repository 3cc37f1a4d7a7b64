"""The talker's prompt: the sum of two tracks of ids, with some rows replaced.

speech:  head <audio_bos> the reference's speech ids...
text:    head transcript sentence <text_eos> <text_pad>...
"""

from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from inlaid.errors import CheckpointError, InputError
from inlaid.models.ming.talker import END, TEXT_PAD, Projection, Talker
from inlaid.models.ming.voices import Voice
from inlaid.prompt import PromptBuilder
from inlaid.prompt.rows import read_rows

SLOT = "<audio_pad>"
BEFORE_THINKER = ["<prompt>", "</prompt>", "<thinker_prefix>"]
AFTER_THINKER = ["</thinker_prefix>", "<vp>", SLOT, "</vp>"]
MARKERS = [*BEFORE_THINKER, *AFTER_THINKER, "<audio_bos>", END, "<text_eos>", TEXT_PAD]


class Composer:
    """Builds the prompts for one voice. Ids from `first_speech_id` on stand for speech."""

    def __init__(
        self,
        talker: Talker,
        prompts: PromptBuilder,
        first_speech_id: int,
        voice: Voice,
        reference: list[int],
        thinker_states: ArrayLike | None,
    ) -> None:
        self._talker, self._tokenizer = talker, prompts.tokenizer
        self._first_speech_id = first_speech_id
        self.markers = {marker: self._id_of(marker) for marker in MARKERS}
        self._transcript = self._spell(voice.transcript)
        self._room = len(reference) - len(self._transcript)

        assert talker.speaker
        if len(voice.speaker) != talker.speaker.inputs:
            raise InputError(
                f"voice {voice.name!r} has {len(voice.speaker)} numbers in its vp_emb, "
                f"but this model needs {talker.speaker.inputs}"
            )
        before, after = (
            2 * self._rows([self.markers[marker] for marker in markers])
            for markers in (BEFORE_THINKER, AFTER_THINKER)
        )
        after[AFTER_THINKER.index(SLOT)] = _projected(voice.speaker, talker.speaker)
        thinker = [] if thinker_states is None else [self._project(thinker_states, prompts.context)]
        self._head = torch.cat([before, *thinker, after])
        self._speech = self._rows([self.markers["<audio_bos>"], *reference])
        self.length = len(self._head) + len(self._speech)

    def fits(self, sentence: str) -> bool:
        """Whether the sentence leaves the text track no longer than the speech track."""
        return len(self._spell(sentence)) <= self._room

    def __call__(self, sentence: str) -> Tensor:
        said = self._spell(sentence)
        padding = [self.markers[TEXT_PAD]] * (self._room - len(said))
        text = self._rows([*self._transcript, *said, self.markers["<text_eos>"], *padding])
        return torch.cat([self._head, self._speech + text])

    def _spell(self, text: str) -> list[int]:
        """Tokenizes a text. Markers and speech tokens that are typed in it stay plain text."""
        tokenizer = self._tokenizer
        ids: list[int] = []
        for token_id in tokenizer.encode(tokenizer.escape(text)):
            if token_id < self._first_speech_id and token_id not in self.markers.values():
                ids.append(token_id)
            else:
                ids += [i for c in tokenizer.token_of(token_id) or "" for i in tokenizer.encode(c)]
        return ids

    def _rows(self, ids: list[int]) -> Tensor:
        return cast(Tensor, self._talker.embeddings)[ids].float()

    def _id_of(self, marker: str) -> int:
        token_id = self._tokenizer.id_of(marker)
        if token_id is None or token_id >= self._first_speech_id:
            raise CheckpointError(f"the talker's tokenizer lacks the token {marker}")
        return token_id

    def _project(self, states: ArrayLike, context: int) -> Tensor:
        if (projection := self._talker.thinker) is None:
            raise InputError("this model has no thinker_to_talker_proj; leave out thinker_states")
        rows = read_rows("thinker_states", states, projection.inputs)
        if len(rows) >= context:
            raise InputError(f"thinker_states has {len(rows):,} rows; expected below {context:,}")
        return _projected(torch.from_numpy(rows), projection)


def _projected(x: Tensor, projection: Projection) -> Tensor:
    weight, bias = cast(tuple[Tensor, Tensor], projection)
    return x.to(weight.device) @ weight.flatten(1).T + bias
