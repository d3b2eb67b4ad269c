"""The entry point: parse, run a command, and turn failures into short messages and exit statuses."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from minillm.cli.parser import parse
from minillm.errors import RunError, UsageError

ECHO = 0.05  # seconds; some programs pass on a signal that the whole group has already had


@contextlib.contextmanager
def answered_at_once() -> Iterator[None]:
    """A thread acknowledges the first Ctrl-C, and leaves on the second. Saved files are whole at every moment."""
    listener, bell = socket.socketpair()  # Windows rings only sockets

    def listen() -> None:
        first = None
        while number := listener.recv(1):
            if number[0] != signal.SIGINT:
                continue
            if first is None:
                first = time.monotonic()
                with contextlib.suppress(OSError):
                    os.write(2, b"\nStopping. Press Ctrl-C again to leave at once; what is saved stays whole.\n")
            elif time.monotonic() - first > ECHO:
                os._exit(130)

    bell.setblocking(False)
    previous, thread = signal.set_wakeup_fd(bell.fileno()), threading.Thread(target=listen, daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        bell.close()
        thread.join()
        listener.close()


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = parse(sys.argv[1:] if arguments is None else arguments)
        args.began = time.monotonic()
        with answered_at_once():
            from minillm.cli import commands
            from minillm.system import progress

            with progress.notes():
                commands.run(args)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UsageError, RunError, OSError) as error:
        from minillm.system.progress import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        # A path that is missing, forbidden or of the wrong kind is a mistake in the call; a full disk is not.
        return 1 if isinstance(error, RunError) or type(error) is OSError else 2
