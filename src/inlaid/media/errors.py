"""The one shape of a media error, and of a warning about media."""

from collections.abc import Iterator
from contextlib import contextmanager

from inlaid import notices
from inlaid.errors import InlaidError, InputError


def input_error(name: str, cause: str, remedy: str) -> InputError:
    """`name: cause; remedy`, on one line whatever a file name or a library put into it."""
    return InputError(printable(f"{name}: {cause}; {remedy}"))


@contextmanager
def as_input_errors(name: str) -> Iterator[None]:
    """Turn a decoder's failure into an InputError. On bad data, decoders raise nearly anything."""
    try:
        yield
    except InlaidError:
        raise
    except MemoryError as error:
        raise input_error(name, "does not fit in memory", "scale it down or shorten it") from error
    except Exception as error:
        raise damaged(name, reason(error)) from error


def damaged(name: str, evidence: str) -> InputError:
    return input_error(name, f"is truncated or damaged ({evidence})", "copy or export it again")


def warn(name: str, loss: str, remedy: str) -> None:
    """Tell the caller what of an input was left out or changed, in the shape of a refusal."""
    notices.warn(printable(f"{name}: {loss}; {remedy}"))


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shorten(text: str, width: int = 100) -> str:
    """Cut out the middle, since both ends of a path or a URL tell something."""
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-width // 2 :]}"


def reason(error: BaseException) -> str:
    """A library's account of a failure, without its error number and file name."""
    return shorten(getattr(error, "strerror", None) or str(error) or type(error).__name__, 160)
