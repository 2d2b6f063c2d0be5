"""The `blockwright` command."""

import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        # Imported here, so that Ctrl-C is quiet during start-up too.
        from blockwright.cli.app import run_command

        run_command()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
