"""Errors and warnings about media. Each is one line: the input, what happened, the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

from inlaid import notices
from inlaid.errors import InlaidError, InputError

_DAMAGE_REMEDY = "copy or export it again"


def input_error(name: str, cause: str, remedy: str) -> InputError:
    """The error `name: cause; remedy`, on one line even if a file name holds line breaks."""
    return InputError(printable(f"{name}: {cause}; {remedy}"))


def damaged(name: str, evidence: str) -> InputError:
    """The error for a file that is too damaged to use."""
    return input_error(name, f"is truncated or damaged ({evidence})", _DAMAGE_REMEDY)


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


def warn(name: str, loss: str, remedy: str) -> None:
    """Tell the caller what of an input was left out or changed."""
    notices.warn(printable(f"{name}: {loss}; {remedy}"))


def warn_of_damage(name: str, loss: str) -> None:
    """Tell the caller what was lost from a damaged file that can still be used."""
    warn(name, loss, _DAMAGE_REMEDY)


def printable(text: str) -> str:
    """Escape line breaks and other control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shorten(text: str, width: int = 100) -> str:
    """Cut out the middle of a long text, since both ends of a path or a URL tell something."""
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-width // 2 :]}"


def reason(error: BaseException) -> str:
    """Another library's error message, without its error number and file name."""
    return shorten(getattr(error, "strerror", None) or str(error) or type(error).__name__, 160)
