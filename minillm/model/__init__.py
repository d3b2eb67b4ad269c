"""The network. Read gpt.py, then layers.py."""
