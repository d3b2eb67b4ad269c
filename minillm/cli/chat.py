"""A conversation in the terminal."""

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
    """Print the answer as it comes, and return the conversation with it. One that is stopped stays as far as it got."""
    text, coming, turns = begin_answer(checkpoint, turns, options)
    try:
        views.streamed("", coming)
    except KeyboardInterrupt:
        if not stoppable:
            raise
        print()
    return [*turns, {"role": "assistant", "content": text.text}]


def converse(checkpoint: Checkpoint, turns: list[Turn], options: Options) -> None:
    """Each line is a message."""
    Template(checkpoint.tokenizer).render([*turns, {"role": "user", "content": ""}])  # refuse before anything is typed
    signal.set_wakeup_fd(-1)  # in other commands, a second Ctrl-C leaves at once
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # and this one counts as Ctrl-C
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
        log.info("Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            if (line := input("> " * typed)).strip():
                turns = answer(checkpoint, [*turns, {"role": "user", "content": line}], options, stoppable=typed)
        except EOFError:
            return print(end="\n" * typed)
        except (KeyboardInterrupt, UsageError) as error:  # neither is worth losing the conversation for
            if not typed:
                raise
            log.info(error)
