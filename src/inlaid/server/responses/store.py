"""Keeps recent responses in memory, for later requests to refer to."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from inlaid.server.errors import ApiError
from inlaid.server.responses.schemas import ItemReference, MessageItem, ResponseRequest
from inlaid.server.schemas import MAX_ENTRIES

KEPT_SECONDS = 24 * 3600
ANSWER_BYTES = 64 << 20
_OVERHEAD = 256  # Bytes that Python takes for a text and its place, beyond its characters.


class ExpiringCache:
    """An LRU cache of lists of ASCII texts. An entry expires `seconds` after its last use."""

    def __init__(self, capacity: int, seconds: float) -> None:
        self._capacity, self._seconds = capacity, seconds
        self._entries: OrderedDict[str, tuple[float, Sequence[str]]] = OrderedDict()
        self.nbytes = 0

    def put(self, key: str, texts: Sequence[str]) -> None:
        self.pop(key)
        if (size := _size(texts)) <= self._capacity:
            self._entries[key] = time.monotonic() + self._seconds, texts
            self.nbytes += size
        self.trim()

    def get(self, key: str) -> Sequence[str] | None:
        self.trim()
        if (texts := self.pop(key)) is not None:
            self.put(key, texts)
        return texts

    def pop(self, key: str) -> Sequence[str] | None:
        _, texts = self._entries.pop(key, (0, None))
        self.nbytes -= _size(texts or ())
        return texts

    def trim(self) -> None:
        while self._entries:
            key, (deadline, _) = next(iter(self._entries.items()))
            if self.nbytes <= self._capacity and deadline > time.monotonic():
                return
            self.pop(key)


class ResponseStore:
    """Conversations hold media, so they have their own cache, where they evict no answers."""

    def __init__(self, max_body: int, seconds: float = KEPT_SECONDS) -> None:
        self._max_body = max_body
        self._answers = ExpiringCache(ANSWER_BYTES, seconds)  # Responses, and each of their items.
        self._conversations = ExpiringCache(4 * max_body, seconds)

    def conversation(self, body: ResponseRequest) -> list[str]:
        """Every item that the model is to read, as JSON."""
        items: list[str] = []
        if (previous := body.previous_response_id) is not None:
            if (earlier := self._conversations.get(previous)) is None:
                raise _gone("response", previous, "previous_response_id")
            items += earlier
        given = body.input
        given = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
        items += (
            self._item(item.id) if isinstance(item, ItemReference) else json.dumps(item.plain())
            for item in given
        )
        refers = previous is not None or any(isinstance(item, ItemReference) for item in given)
        if len(items) >= MAX_ENTRIES or (refers and sum(map(len, items)) > self._max_body):
            message = (
                f"the conversation is over the limit of {MAX_ENTRIES - 1:,} items or "
                f"{self._max_body:,} bytes (--max-body); begin a new one"
            )
            raise ApiError(413, message, param="input")
        return items

    def keep(self, conversation: list[str], response: dict[str, Any]) -> None:
        output = {item["id"]: json.dumps(item) for item in response["output"]}
        for key, text in (output | {response["id"]: json.dumps(response)}).items():
            self._answers.put(key, [text])
        self._conversations.put(response["id"], [*conversation, *output.values()])

    def response(self, key: str) -> dict[str, Any]:
        if not key.startswith("resp_") or (found := self._answers.get(key)) is None:
            raise _gone("response", key)
        return json.loads(found[0])

    def delete(self, key: str) -> None:
        self._conversations.pop(key)
        response = self.response(key)
        for entry in [response, *response["output"]]:
            self._answers.pop(entry["id"])

    async def forget_in_time(self) -> None:
        """Runs until it is cancelled, so that a server with no requests forgets too."""
        while True:
            await asyncio.sleep(60)
            self._answers.trim()
            self._conversations.trim()

    def _item(self, key: str) -> str:
        if key.startswith("resp_") or (found := self._answers.get(key)) is None:
            raise _gone("item", key, "input")
        return found[0]


def _size(texts: Sequence[str]) -> int:
    return sum(len(text) + _OVERHEAD for text in texts)


def _gone(noun: str, key: str, param: str | None = None) -> ApiError:
    message = (
        f"the {noun} {key!r:.80} is not stored: it has expired, was never kept, or is from before "
        "the server started; send the whole conversation as input, with store set to false"
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(404, message, param=param, code=code)
