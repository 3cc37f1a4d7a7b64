"""For `ask` and `chat`: puts what is said in files into the prompt of a model that cannot hear."""

from contextlib import closing
from typing import TYPE_CHECKING

from inlaid.cli.terminal import note, progress_bar
from inlaid.models import defaults

if TYPE_CHECKING:
    from inlaid.prompt import Part
    from inlaid.tasks.service import Service


def with_transcripts(parts: list["Part"], chat: "Service", is_on: bool) -> list["Part"]:
    """Put transcripts among the parts. The model that writes them is freed before the answer."""
    from inlaid.tasks.hearing import Ears

    with closing(Ears(defaults.TRANSCRIBE_MODEL, chat, note, is_on)) as ears, progress_bar():
        return ears.hear(parts)
