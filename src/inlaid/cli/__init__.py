"""The command line. Commands import the engine only when they run, so that `--help` is quick."""

import os
import sys
import warnings
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from inlaid.cli.ask import ask
from inlaid.cli.batch import batch
from inlaid.cli.chat import chat
from inlaid.cli.embed import embed
from inlaid.cli.info import info
from inlaid.cli.npu_embed import npu_embed
from inlaid.cli.search import search
from inlaid.cli.serve import serve
from inlaid.cli.speak import speak
from inlaid.cli.terminal import note
from inlaid.cli.transcribe import transcribe
from inlaid.cli.verify import verify
from inlaid.errors import InlaidError

app = typer.Typer(
    help="Run language models that see, hear and speak.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (ask, chat, serve, embed, search, transcribe, speak, batch, npu_embed, verify, info):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"inlaid {version('inlaid')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    warnings.showwarning = lambda message, *_, **__: note(f"inlaid: warning: {message}")
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="inlaid", standalone_mode=False)
    except InlaidError as error:
        note(f"inlaid: {error}")
        status = 2
    except typer.TyperException as error:
        note(f"inlaid: {error.format_message().rstrip('.')}; see --help")
        status = 2
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except BrokenPipeError:  # The reader has had enough, and Python must not flush to it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status)
