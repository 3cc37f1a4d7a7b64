"""What a family supplies to turn media into a prompt."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from inlaid.media import Media
from inlaid.prompt.spans import Prompt, Span


class Placeholder(NamedTuple):
    text: str  # Stands for a whole item in a rendered template.
    token_id: int  # Stands at each position of the item's spans.
    # Tokens around the placeholder that are removed with it, since `expand` writes its own.
    wrapper: tuple[str, str] | None = None


class Processor:
    """Turns media into spans, from many threads at once. This base class takes only text."""

    placeholders: Mapping[str, Placeholder] = {}  # By modality.

    def expand(self, item: Media) -> Iterator[str | Span]:
        """What replaces an item's placeholder: spans, and the text around them."""
        raise NotImplementedError

    def annotate(self, prompt: Prompt) -> Prompt:
        """Adds positions and modalities, where the family has a rule for them."""
        return prompt
