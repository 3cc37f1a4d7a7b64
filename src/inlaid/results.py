"""What the engine gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]
ToolCall = dict[
    str, Any
]  # As in OpenAI's API, so that it can go back into a conversation as it is.


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A whole answer.

    `token_ids` includes the token that ended it. `logprobs`, if `top_logprobs` was set, has one
    `{token id: logprob}` per token, likeliest first, from the model's raw distribution.
    `timings` holds seconds since the call: `prepared`, `first_token` and `total`.
    """

    text: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    timings: dict[str, float]
    logprobs: list[dict[int, float]] | None = None


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of an answer. The last one carries the whole `reply`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # Each comes whole.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    reply: Reply | None = None
