"""How slow work tells a front end where it stands."""

from collections.abc import Callable
from contextvars import ContextVar

# (what is being done, units done, units in all)
Callback = Callable[[str, int, int], None]


def ignore(task: str, done: int, total: int) -> None:
    pass


# A request keeps the callback of the context that made it, and calls it from the engine's thread.
callback: ContextVar[Callback] = ContextVar("progress_callback", default=ignore)
