"""The commands. Each imports the engine only when it runs, so that `--help` is quick."""

import warnings
from typing import Annotated

import typer

import inlaid
from inlaid.cli.ask import ask
from inlaid.cli.batch import batch
from inlaid.cli.chat import chat
from inlaid.cli.embed import embed
from inlaid.cli.info import info
from inlaid.cli.models import models, pull
from inlaid.cli.npu_embed import npu_embed
from inlaid.cli.read import read
from inlaid.cli.search import search
from inlaid.cli.serve import serve
from inlaid.cli.speak import speak
from inlaid.cli.streams import StdoutError, guarded_streams
from inlaid.cli.terminal import note, note_warning
from inlaid.cli.transcribe import transcribe
from inlaid.cli.verify import verify
from inlaid.cli.wording import with_flags
from inlaid.errors import InlaidError

app = typer.Typer(
    help="Run language models that see, hear and speak.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS = (
    *(ask, chat, read, serve, embed, search, transcribe, speak, batch, npu_embed),
    *(models, pull, verify, info),
)
for command in COMMANDS:
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"inlaid {inlaid.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _flags_of(name: str) -> set[str]:
    command = typer.main.get_group(app).commands.get(name)
    return {flag for parameter in command.params for flag in parameter.opts} if command else set()


def run(arguments: list[str]) -> int:
    """Run a command, report its failure in one line, and return the exit status."""
    warnings.showwarning = lambda message, *_, **__: note_warning(str(message))
    with guarded_streams():
        try:
            return app(arguments or ["--help"], prog_name="inlaid", standalone_mode=False) or 0
        except InlaidError as error:
            note(f"inlaid: {with_flags(str(error), _flags_of(arguments[0]))}")
        except typer.TyperException as error:
            note(f"inlaid: {error.format_message().rstrip('.')}; see --help")
        except StdoutError as error:
            if error.is_broken_pipe:  # The reader has had enough.
                return 0
            note(f"inlaid: {error}")
        except (KeyboardInterrupt, typer.Abort):
            return 130
    return 2
