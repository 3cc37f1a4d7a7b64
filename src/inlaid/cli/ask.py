"""`inlaid ask`"""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument

from inlaid.cli import flags
from inlaid.cli.terminal import print_answer, progress_bar

DEFAULT_MAX_TOKENS = 512


@flags.with_flag_groups
def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    files: Annotated[list[str] | None, Argument(help="Pictures and videos: paths or URLs.")] = None,
    *,
    model: flags.Model = flags.CHAT_MODEL,
    system: flags.System = None,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
    sampling: flags.SamplingFlags,
) -> None:
    """Ask one question about any mix of files. The answer is cut at 512 tokens by default."""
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
