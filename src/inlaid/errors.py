"""Every failure that Inlaid reports. A message is one line: the input, the cause, the remedy."""


class InlaidError(Exception):
    """A request or a model could not be served; the message says why."""


class InputError(InlaidError):
    """The caller's input is at fault: a file, a message or an option."""


class TextForMedia(InputError):
    """A text or a PDF stands where media is wanted. The remedy is for one who writes a prompt."""

    @property
    def without_remedy(self) -> str:
        return str(self).rpartition("; ")[0]


class CheckpointError(InlaidError):
    """A model cannot be found, read or run as published."""


def one_line(error: BaseException) -> str:
    """Another library's error, fit to be quoted in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
