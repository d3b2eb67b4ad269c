"""Interactive chat in the terminal."""

import contextlib
import signal
import sys

from minillm.checkpoint import Checkpoint
from minillm.cli import views
from minillm.errors import UsageError
from minillm.generation.chat import begin_answer
from minillm.generation.options import Options
from minillm.system.progress import log
from minillm.tokenization.chat_template import Template, Turn


def answer(checkpoint: Checkpoint, turns: list[Turn], options: Options, stoppable: bool = False) -> list[Turn]:
    """Stream the model's reply, and return the conversation with the reply appended.

    If `stoppable` is true, Ctrl-C ends the reply early, and the partial reply is kept.
    """
    text, coming, turns = begin_answer(checkpoint, turns, options)
    try:
        views.streamed("", coming)
    except KeyboardInterrupt:
        if not stoppable:
            raise
        print()
    return [*turns, {"role": "assistant", "content": text.text}]


def converse(checkpoint: Checkpoint, turns: list[Turn], options: Options) -> None:
    """Run a conversation in which each line of standard input is one user message."""
    # Render the template once, so that a missing or unusable template fails before the user types anything.
    Template(checkpoint.tokenizer).render([*turns, {"role": "user", "content": ""}])
    signal.set_wakeup_fd(-1)  # unlike in other commands, a second Ctrl-C must not exit the program
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # SIGTERM must exit, instead of being handled like Ctrl-C
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing and history)
        log.info("Press Ctrl-C to stop a reply, or Ctrl-D to exit.")
    while True:
        try:
            if (line := input("> " * typed)).strip():
                turns = answer(checkpoint, [*turns, {"role": "user", "content": line}], options, stoppable=typed)
        except EOFError:
            return print(end="\n" * typed)
        except (KeyboardInterrupt, UsageError) as error:  # an interactive conversation continues after either
            if not typed:
                raise
            log.info(error)
