"""`inlaid serve`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from inlaid.cli import flags
from inlaid.cli.terminal import progress_bar
from inlaid.errors import InputError
from inlaid.models import defaults
from inlaid.server.settings import Settings

if TYPE_CHECKING:
    from fastapi import FastAPI

Names = list[str] | None

DEFAULTS = {
    "chat": defaults.CHAT_MODEL,
    "generate": defaults.CHAT_MODEL,
    "embed": defaults.EMBED_MODEL,
    "transcribe": defaults.TRANSCRIBE_MODEL,
    "read": defaults.READ_MODEL,
    "rerank": defaults.RERANK_MODEL,
}
DEFAULT_MODELS = (*dict.fromkeys(DEFAULTS.values()), defaults.TEXT_MODEL)


@flags.with_flag_groups
def serve(
    models: Annotated[Names, Argument(help="Folders or Hub ids. With none, the defaults.")] = None,
    *,
    model: Annotated[Names, Option("--model", "-m", help="The same, as a flag.")] = None,
    alias: Annotated[
        Names, Option(metavar="NAME=MODEL", help="Serve a model by this name too.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = Settings.port,
    api_key: Annotated[str | None, Option(envvar="INLAID_API_KEY", help="Demand this key.")] = None,
    allow_host: Annotated[Names, Option(help="A name that clients reach the server by.")] = None,
    allow_origin: Annotated[Names, Option(help="A web origin whose pages may call.")] = None,
    allow_media_host: Annotated[Names, Option(help="A private host to fetch media from.")] = None,
    allow_media_folder: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder to read media from.")
    ] = None,
    max_requests: Annotated[
        int, Option(min=1, help="Requests at once; more get status 429.")
    ] = Settings.max_requests,
    max_body: Annotated[
        str, Option(help="The size limit of a request, and of its downloads.")
    ] = "64MiB",
    max_upload: Annotated[
        str | None,
        Option(help="The size limit of a file to transcribe: 8GiB, or a larger --max-body."),
    ] = None,
    engine_flags: flags.EngineFlags,
) -> None:
    """Serve OpenAI's API, and a page to try the models. --alias, --allow-host, --allow-origin and
    --allow-media-host can be repeated."""
    from inlaid.scheduling.memory import parse_size
    from inlaid.server.process import run

    named = [*(models or ()), *(model or ())]
    aliases, options = _read_aliases(alias or []), engine_flags.options()
    if named or not set(aliases.values()) <= set(DEFAULT_MODELS):
        adapters = options["lora"] if isinstance(options["lora"], dict) else {}
        named += [name for name in aliases.values() if name not in (*named, *adapters)]
    body_bytes = parse_size(max_body, "--max-body")
    upload_bytes = parse_size(max_upload or max(Settings.max_upload, body_bytes), "--max-upload")
    settings = Settings(
        models=named or DEFAULT_MODELS,
        lazy=not named,
        defaults={} if named else DEFAULTS,
        engine_options=options,
        aliases=aliases,
        host=host,
        port=port,
        api_key=api_key,
        allowed_hosts=allow_host or (),
        allowed_origins=[origin.rstrip("/") for origin in allow_origin or ()],
        media_hosts=allow_media_host or (),
        media_folder=allow_media_folder,
        max_requests=max_requests,
        max_body=body_bytes,
        max_upload=upload_bytes,
    )
    run(settings, _create_with_progress)


def _read_aliases(given: list[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in given)
    aliases = {name: model for name, _, model in pairs if name and model}
    if len(aliases) < len(given):
        raise InputError("each --alias takes a name of its own and a model, as in gpt-4o=MODEL")
    return aliases


def _create_with_progress(settings: Settings) -> "FastAPI":
    from inlaid.server.app import create_app

    with progress_bar():
        return create_app(settings)
