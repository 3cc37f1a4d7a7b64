"""Incremental detokenizing and marker search. Text that may still change is held back."""

from collections.abc import Callable, Sequence


class Detokenizer:
    """A token's text can depend on the token before it, and a character can span several. So
    new tokens are decoded after the last ones that gave text, and held until they are whole."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        """`before` holds the tokens that the new ones continue, so that a first space is kept."""
        self._decode = decode
        self._window = list(before)
        self._settled = len(before)  # Tokens of the window whose text has been given out.
        self._settled_length = len(decode(before)) if before else 0

    def add(self, token_id: int) -> str:
        self._window.append(token_id)
        fresh = self.pending()
        if not fresh and not self._decode([token_id, token_id]):
            self._window.pop()  # A control token, which leaves no trace.
            return ""
        if not fresh or fresh.endswith("\ufffd"):
            return ""
        del self._window[: self._settled]
        self._settled, self._settled_length = len(self._window), len(self._decode(self._window))
        return fresh

    def flush(self) -> str:
        """The held text, where nothing can complete it: before a marker, and at the end."""
        if text := self.pending():
            del self._window[self._settled :]
        return text

    def pending(self) -> str:
        return self._decode(self._window)[self._settled_length :]


class MarkerScanner:
    """Finds the first of some markers in text that arrives in pieces."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers = markers
        self.held = ""  # What may be the start of a marker; or, after a match, what followed it.

    def add(self, text: str) -> tuple[str, str | None]:
        """The text that is certain to come before any marker, and the marker if one was found."""
        text = self.held + text
        hits = [(at + len(m), at, m) for m in self.markers if (at := text.find(m)) >= 0]
        if hits:
            end, start, marker = min(hits)
            self.held = text[end:]
            return text[:start], marker
        safe = min((_overlap_start(text, marker) for marker in self.markers), default=len(text))
        self.held = text[safe:]
        return text[:safe], None


def _overlap_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that begins `marker` starts."""
    at = text.find(marker[0], max(0, len(text) - len(marker)))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
