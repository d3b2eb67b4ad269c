"""Ctrl-C. Python answers it only between its own instructions, and the compiler can run for minutes without one."""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

ECHO = 0.05  # seconds; some programs pass on a signal that the whole group has already had


def _listen(listener: socket.socket) -> None:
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
    listener.close()


def _interrupt_again(lost: Any) -> None:
    """Python discards what a garbage collector's callback raises, and JAX has such a callback.

    So Ctrl-C is sent again once this hook has returned: as SIGTERM, which does not count as a second one.
    """
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(ECHO, _thread.interrupt_main, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(lost)


@contextlib.contextmanager
def answered_at_once() -> Iterator[None]:
    """A thread acknowledges the first Ctrl-C, and leaves on the second. Saved files are whole at every moment."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    # Python writes a byte to `bell` as soon as a signal comes. On Windows that must be a socket, and not a pipe.
    listener, bell = socket.socketpair()
    bell.setblocking(False)
    previous = signal.set_wakeup_fd(bell.fileno())
    threading.Thread(target=_listen, args=[listener], daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        bell.close()  # which ends the thread
