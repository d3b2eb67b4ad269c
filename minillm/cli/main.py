"""The entry point: parse the arguments, run a command, and turn errors into short messages and exit statuses."""

import os
import sys
import time
from collections.abc import Sequence

from minillm.cli.interrupts import handle_interrupts
from minillm.cli.parser import parse
from minillm.errors import RunError, UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        args = parse(sys.argv[1:] if arguments is None else arguments)
        args.began = time.monotonic()
        with handle_interrupts():
            from minillm.cli import commands
            from minillm.system import progress

            with progress.notes():
                commands.run(args)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reading program, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UsageError, RunError, OSError) as error:
        from minillm.system.progress import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        # A path that is missing, forbidden or of the wrong type is a usage error (status 2). A full disk is not.
        return 1 if isinstance(error, RunError) or type(error) is OSError else 2
