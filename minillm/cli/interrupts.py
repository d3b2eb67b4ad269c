"""Immediate handling of Ctrl-C.

Python runs signal handlers only between bytecode instructions, and the XLA compiler can run for minutes without
returning to Python. So a separate thread listens for the signal.
"""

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

# Some programs forward a signal that the whole process group has already received. So a second Ctrl-C within this
# time is treated as a duplicate of the first.
DUPLICATE_SECONDS = 0.05


def _listen(listener: socket.socket) -> None:
    first = None
    while number := listener.recv(1):
        if number[0] != signal.SIGINT:
            continue
        if first is None:
            first = time.monotonic()
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping. Press Ctrl-C again to exit immediately; saved files stay intact.\n")
        elif time.monotonic() - first > DUPLICATE_SECONDS:
            os._exit(130)
    listener.close()


def _interrupt_again(lost: Any) -> None:
    """Raise a KeyboardInterrupt again if Python has discarded it.

    Python discards exceptions that are raised in a garbage collector callback, and JAX has such a callback.

    The interrupt is sent again after this hook returns. It is sent as SIGTERM, which does not count as a second Ctrl-C.
    """
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(DUPLICATE_SECONDS, _thread.interrupt_main, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(lost)


@contextlib.contextmanager
def handle_interrupts() -> Iterator[None]:
    """Start a thread that acknowledges the first Ctrl-C, and exits the process on the second.

    Exiting is safe at any moment, because files are saved atomically.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    # Python writes a byte to `sender` as soon as a signal arrives. Windows requires a socket here, not a pipe.
    listener, sender = socket.socketpair()
    sender.setblocking(False)
    previous = signal.set_wakeup_fd(sender.fileno())
    threading.Thread(target=_listen, args=[listener], daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        sender.close()  # closing the socket ends the listener thread
