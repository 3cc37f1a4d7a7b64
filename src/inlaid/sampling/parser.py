"""Splits an answer's text, as it arrives, into reasoning, tool calls and content."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Literal

from inlaid.prompt import ToolCallFormat, Tools
from inlaid.results import ToolCall
from inlaid.sampling.detokenizer import MarkerScanner

# An answer is in its "opening" until its first text. In most formats, thinking begins only there.
Section = Literal["opening", "thinking", "text", "call"]


@dataclass
class ParsedText:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class AnswerParser:
    """A malformed call is returned as text."""

    def __init__(self, call_format: ToolCallFormat, tools: Tools, thinking: bool) -> None:
        self._format = call_format
        functions = [tool["function"] for tool in tools.allowed]
        self._parameters = {function["name"]: function.get("parameters") for function in functions}
        self._opening = self._call = ""
        self._trim = thinking  # White space after a marker belongs to the markup.
        self._label = ""  # What is still to come of the label of its thinking.
        self._written = 0  # Characters of the open call that the caller wrote.
        self.calls = 0
        self._enter("thinking" if thinking else "opening")

    @property
    def is_thinking(self) -> bool:
        return self._section == "thinking"

    @property
    def open_call(self) -> str | None:
        """The text so far of an unfinished call, or None outside a call."""
        return self._call + self._scanner.held if self._section == "call" else None

    @property
    def _may_think(self) -> bool:
        return self._section == "opening" or self._format.parts_are_messages

    def awaits(self, marker: str) -> bool:
        """Whether `marker` would open or close a section here."""
        if marker and marker == self._format.quote:
            return self._section == "call"
        is_past_thinking = self._section == "text" and not self._may_think
        is_late_thinking = is_past_thinking and marker not in self._openings
        return marker in self._scanner.markers and not is_late_thinking

    def resume(self, written: str) -> None:
        """Reads the caller's prefill, so that parsing continues from it without returning it."""
        if not self.is_thinking and written.strip():
            self._enter("text")
        self.add(written)
        if self._section != "call":
            self._scanner.held = ""
        self._trim = self._trim and not written.strip()
        self._written = (
            len(self._opening + (self.open_call or "")) if self._section == "call" else 0
        )
        self.calls = 0

    def add(self, text: str, last: bool = False) -> ParsedText:
        out = ParsedText()
        while True:
            certain, marker = self._scanner.add(text)
            self._take(certain, out)
            if marker is None:
                break
            text = self._scanner.held
            self._cross(marker, out)
        if last:
            self._take(self._scanner.held, out)
            if self._section == "call" and not self._close_call(out):
                out.text += (self._opening + self._call)[self._written :]
        return out

    def _enter(self, section: Section) -> None:
        thinking, call = self._format.thinking or ("", ""), self._format.call
        names = list(self._parameters)
        self._openings = openings = self._format.call_openings(names) if names else []
        ends = {
            "opening": [thinking[0], *openings],
            "thinking": [thinking[1]],
            "text": [thinking[0], *openings] if self._format.parts_are_messages else openings,
            "call": [call[1]],
        }
        self._section = section
        self._scanner = MarkerScanner([marker for marker in ends[section] if marker])

    def _take(self, text: str, out: ParsedText) -> None:
        """Adds text that holds no marker to the current section."""
        if self._section == "call":
            self._call += text
            return
        if self._label and text:
            label, self._label = self._label, ""
            if label.startswith(text[: len(label)]):
                text, self._label = text[len(label) :], label[len(text) :]
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        if self.is_thinking:
            out.reasoning += text
            return
        out.text += text
        if text.strip():
            self._section = "text"

    def _cross(self, marker: str, out: ParsedText) -> None:
        """Moves to the section that follows `marker`."""
        call_format = self._format
        if self._section == "thinking":
            self._trim, self._label = True, ""
            self._enter("opening")
        elif self._section == "call":
            if self._close_call(out):
                self._trim = True
                self._enter("text")
            else:  # The marker may stand inside one of the call's strings.
                self._call += marker
                self._enter("call")
        elif marker in self._openings:
            self._opening = "" if call_format.call_is_bare else marker
            self._call = (
                marker if call_format.call_is_bare and marker != call_format.stray_opening else ""
            )
            self._enter("call")
        elif self._may_think:
            self._trim, self._label = True, call_format.thinking_label
            self._enter("thinking")
        else:
            self._take(marker, out)
            self._enter("text")

    def _close_call(self, out: ParsedText) -> bool:
        calls = self._format.parse(self._call, self._parameters)
        try:
            functions = [{"name": name, "arguments": _as_json(given)} for name, given in calls]
        except ValueError:  # Python reads NaN and 1e999, but no client could.
            return False
        if not functions:
            return False
        for function in functions:
            call_id = f"call_{secrets.token_hex(12)}"
            out.tool_calls.append({"id": call_id, "type": "function", "function": function})
        self.calls += len(calls)
        self._written = 0
        return True


def _as_json(arguments: object) -> str:
    """A lone surrogate stays an escape, since UTF-8 cannot hold it."""
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()
