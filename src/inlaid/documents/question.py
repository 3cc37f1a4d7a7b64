"""What is asked of files, and in what form the answer is wanted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inlaid.documents.fields import Field
from inlaid.documents.values import DateOrder


@dataclass(frozen=True)
class Question:
    text: str
    system: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # With any `schema` and `adapter`.
    fields: Sequence[Field] = ()
    date_order: DateOrder | None = None

    def messages(self, files: Sequence[object], more: str = "") -> list[dict[str, Any]]:
        """The conversation. Each file is media or text, and `more` follows the question."""
        parts = [*files, f"{self.text} {more}".strip() if more else self.text]
        texts = [part for part in parts if isinstance(part, str)]
        content = "".join(texts) if len(texts) == len(parts) else parts
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, {"role": "user", "content": content}]
