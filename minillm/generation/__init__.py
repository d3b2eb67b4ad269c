"""Generating text: prompts, stop texts, streaming, chat and speculative decoding, on top of core/decode.py."""
