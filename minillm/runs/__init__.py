"""A run's folder: finding it, resuming from it, and writing to it."""
