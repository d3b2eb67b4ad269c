"""Asking what a part of a model does, by changing the value that it passes on."""

from collections.abc import Mapping
from dataclasses import replace

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.experiments.intervention import Change, with_changes


def intervene(checkpoint: Checkpoint, changes: Mapping[str, Change]) -> Checkpoint:
    """A checkpoint in which each site's value passes through its function. The given one is left as it was.

    The sites are "h.N" (block N's output), "h.N.attn" and "h.N.mlp", all [batch, time, width], and "h.N.heads",
    [batch, time, heads, size], before attention's projection.
    """
    require_checkpoint(checkpoint)
    return replace(checkpoint, model=with_changes(checkpoint.model, changes))
