"""Ablations: studying what a part of a model does by changing its output."""

from collections.abc import Mapping
from dataclasses import replace

from minillm.checkpoint import Checkpoint, require_checkpoint
from minillm.experiments.intervention import Change, with_changes


def intervene(checkpoint: Checkpoint, changes: Mapping[str, Change]) -> Checkpoint:
    """Return a checkpoint that applies a function to the activations at each named site. The original is unchanged.

    The sites "h.N" (the output of block N), "h.N.attn" and "h.N.mlp" have the shape [batch, time, width]. The site
    "h.N.heads" comes before attention's output projection, and has the shape [batch, time, heads, head_dim].
    """
    require_checkpoint(checkpoint)
    return replace(checkpoint, model=with_changes(checkpoint.model, changes))
