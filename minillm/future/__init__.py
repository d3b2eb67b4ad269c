"""The future encoder: multi-token prediction from every layer of a GPT. docs/future.md explains it."""
