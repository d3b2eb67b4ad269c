"""The network. Read gpt.py, then layers.py."""

from minillm.system import edits

edits.watch(__name__)
