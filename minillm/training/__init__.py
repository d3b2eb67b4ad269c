"""From text to a trained model."""

from minillm.system import edits

edits.watch(__name__)
