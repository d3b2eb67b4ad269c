"""Saving and loading checkpoints, and the layout of a run folder."""
