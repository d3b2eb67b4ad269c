"""From files to token ids."""

from minillm.system import edits

edits.watch(__name__)
