"""Writes cues as SRT and VTT. Heard text is never markup."""

import re
from collections.abc import Iterable
from html import escape

from inlaid.subtitles.cues import Cue

# The places inside a tag, an arrow, an entity or a line break of SSA, which SRT players know too.
_INSIDE_MARKUP = re.compile(r"(?<=<)(?=\S|[^<]*>)|(?<=--)(?=>)|(?<=&)(?=#?\w+;)|(?<=\\)(?=[Nnh])")
_WORD_JOINER = "\u2060"
_WIDE_BRACES = str.maketrans("{}", "\uff5b\uff5d")


def to_srt(cues: Iterable[Cue]) -> str:
    """SRT has no escapes. An invisible character breaks up what would be markup, and braces are
    made wide, since players hide whatever stands between two."""
    return "".join(
        f"{number}\n{_timing(cue, ',')}\n"
        f"{_INSIDE_MARKUP.sub(_WORD_JOINER, cue.text).translate(_WIDE_BRACES)}\n\n"
        for number, cue in enumerate(cues, 1)
    )


def to_vtt(cues: Iterable[Cue]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_timing(cue, '.')}\n{escape(cue.text, quote=False)}\n\n" for cue in cues
    )


def clock(seconds: float) -> str:
    """As a player shows a time: 12:34, or 1:02:03."""
    minutes, whole = divmod(int(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{whole:02}"
        if minutes >= 60
        else f"{minutes}:{whole:02}"
    )


def _timing(cue: Cue, decimal_mark: str) -> str:
    def stamp(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        hours, minutes = divmod(whole // 60, 60)
        return f"{hours:02}:{minutes:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{stamp(cue.start)} --> {stamp(cue.end)}"
