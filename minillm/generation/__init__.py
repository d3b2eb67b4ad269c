"""From a prompt to new text."""

from minillm.system import edits

edits.watch(__name__)
