"""Evaluating models. Perplexity and tasks both get their log-probabilities from spans.py."""
