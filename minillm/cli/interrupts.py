"""Python runs a signal's handler only between its own instructions, and compiling is one that can last minutes."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator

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
