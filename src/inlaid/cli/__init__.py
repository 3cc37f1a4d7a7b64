"""The command line. This module imports next to nothing, so that Ctrl-C is handled at once."""

import sys


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    try:
        from inlaid.cli.interrupts import ending_on_signals
        from inlaid.cli.streams import reserve_closed_streams, use_utf8

        reserve_closed_streams()
        use_utf8()
        with ending_on_signals():
            from inlaid.cli.commands import run

            status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


def __getattr__(name: str) -> object:
    if name != "app":
        raise AttributeError(f"module 'inlaid.cli' has no attribute {name!r}")
    from inlaid.cli.commands import app

    return app
