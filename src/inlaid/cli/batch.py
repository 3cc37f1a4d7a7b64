"""`inlaid batch`"""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from inlaid.cli import flags, interrupts
from inlaid.cli.serve import DEFAULTS, Names
from inlaid.cli.terminal import note, note_warning, progress_bar
from inlaid.server.settings import Settings

RAY_SHUTDOWN_SECONDS = 10


@flags.with_flag_groups
def batch(
    requests: Annotated[Path, Argument(help="OpenAI's batch format: one request on each line.")],
    *,
    out: Annotated[Path, Option(help="Results are appended here, and a job resumes from it.")],
    model: Annotated[
        Names, Option("--model", "-m", help="Repeatable. By default, what the requests name.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster; local starts one.")
    ] = None,
    allow_media_host: Annotated[Names, Option(help="A private host to fetch media from.")] = None,
    allow_media_folder: Annotated[
        Path | None,
        Option(
            exists=True,
            file_okay=False,
            help="A folder to read media from. By default, that of the requests.",
        ),
    ] = None,
    max_body: Annotated[
        str, Option(help="The size limit of a line, and of its downloads.")
    ] = "64MiB",
    engine_flags: flags.EngineFlags,
) -> None:
    """Answer a file of chat, completion and embedding requests. The same command resumes."""
    from inlaid.batch.job import run
    from inlaid.scheduling.memory import parse_size

    settings = Settings(
        models=model or (),
        defaults=DEFAULTS,
        engine_options=engine_flags.options(),
        media_hosts=allow_media_host or (),
        media_folder=(allow_media_folder or requests.parent).absolute(),
        max_body=parse_size(max_body, "--max-body"),
    )
    with progress_bar(), interrupts.grace(RAY_SHUTDOWN_SECONDS) if ray else nullcontext():
        tally = run(requests, out, settings, ray)
    if tally.warned.rows:
        note_warning(f"{tally.warned.rows:,} with warnings, such as {tally.warned.first}")
    if tally.failed.rows:
        note(f"inlaid: {tally.failed.rows:,} failed, such as {tally.failed.first}")
    earlier = f", {tally.earlier:,} from before" if tally.earlier else ""
    note(f"[{tally.total:,} results in {out}{earlier}, {tally.failed.rows:,} failed]")
