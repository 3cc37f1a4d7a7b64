"""How slow work tells a front end where it stands."""

from collections.abc import Callable
from contextvars import ContextVar

# (what is being done, units done, units in all)
Listener = Callable[[str, int, int], None]


def ignore(task: str, done: int, total: int) -> None:
    pass


# A request keeps the listener of the context that made it, and calls it from the engine's thread.
listener: ContextVar[Listener] = ContextVar("progress_listener", default=ignore)
