"""Gradient checkpointing (--remat): the backward pass runs each block again, instead of storing its activations."""

from typing import Any

import jax

from minillm.experiments.aux_loss import AuxLoss, with_aux_losses
from minillm.experiments.intervention import Wrapper
from minillm.model import GPT


class Rematerialized(Wrapper):
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        def run() -> Any:
            copy = jax.tree.map(lambda x: x, self.inner)  # Flax lets a module sow only in the trace that created it
            return with_aux_losses(lambda block: block(*arguments, **named), copy)

        output, losses = jax.checkpoint(run)()
        for name, loss in losses.items():
            self.sow(AuxLoss, name, loss)
        return output


def rematerialize(model: GPT) -> None:
    for blocks in model.h, getattr(model.future, "h", []):
        for index, block in enumerate(blocks):
            blocks[index] = Rematerialized(block)
