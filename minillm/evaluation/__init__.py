"""From a model and text to figures. One scorer of spans serves perplexity and tasks."""
