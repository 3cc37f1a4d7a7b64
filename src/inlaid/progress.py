"""Reports the progress of slow work to a front end, through a callback in a context variable."""

from collections.abc import Callable
from contextvars import ContextVar

# Called with (what is being done, units done, units in all)
Callback = Callable[[str, int, int], None]


def ignore(task: str, done: int, total: int) -> None:
    """The default callback, which shows nothing."""
    pass


# A request takes the callback from the context that made it, and calls it on the engine's thread.
callback: ContextVar[Callback] = ContextVar("progress_callback", default=ignore)
