"""`inlaid ask`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from inlaid.cli import flags
from inlaid.cli.terminal import print_answer, progress_bar
from inlaid.errors import InputError
from inlaid.models import defaults

DEFAULT_MAX_TOKENS = 512


@flags.with_flag_groups
def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    files: Annotated[
        list[str] | None, Argument(help="Pictures, sound and video: paths or URLs.")
    ] = None,
    *,
    model: flags.Model = defaults.CHAT_MODEL,
    system: flags.System = None,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
    sampling: flags.SamplingFlags,
) -> None:
    """Ask one question about any mix of files. The answer is cut at 512 tokens by default."""
    if _is_media_file(question):
        raise InputError(f'the question comes first, as in: inlaid ask "What is this?" {question}')
    media = [media_flags.open(path) for path in files or ()]
    if sampling.max_tokens is None:
        sampling = replace(sampling, max_tokens=max(DEFAULT_MAX_TOKENS, sampling.min_tokens or 0))
    keywords = sampling.keywords()
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": [*media, question] if media else question})
    with progress_bar():
        engine = engine_flags.open(model)
    with engine:
        print_answer(engine.stream(messages, **keywords), as_json)


def _is_media_file(text: str) -> bool:
    """Whether the question is only a file's name, whose content a model would make up."""
    from inlaid.media import from_file

    try:
        return Path(text).is_file() and bool(from_file(text))
    except (OSError, InputError):
        return False
