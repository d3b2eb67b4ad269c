"""From a prompt to new text."""
