"""The `blockwright` command.

Start with `app.py`, which lists the commands. Each has a file that declares its flags and calls the
library, which it imports only when it runs. `output.py` and the `*_options.py` files are shared.
"""

import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        # Imported here, so that Ctrl-C is quiet during start-up too.
        from blockwright.jit.cpus import limit_library_threads

        limit_library_threads()  # before anything can import NumPy or PyTorch
        from blockwright.cli.app import run_command

        run_command()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
