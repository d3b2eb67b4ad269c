"""Fit a scaling law on a laptop, following Hoffmann et al. (2022).

For each compute budget, this trains models of several sizes and fits a parabola to their losses. Power laws fitted to
the minima then predict a run with three times the largest budget. If interrupted, run the same command to resume.
"""

import argparse
import functools
import os
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import minillm

if "JAX_NUM_CPU_DEVICES" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 2)  # small models train faster with a device for each core
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a file or a folder, with 10 MB of text or more")
parser.add_argument("out", type=Path, help="a folder for the runs and the picture")
parser.add_argument("scale", type=float, nargs="?", default=1.0, help="multiplies every budget (default: 1)")
data, out, scale = vars(parser.parse_args()).values()
BUDGETS = scale * np.array([2e11, 6e11, 2e12])  # FLOPs
WIDTHS = [8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384]
COMMON = minillm.TrainConfig(data=data, tokenizer="bytes", layers=2, heads=2, hold_out=200_000, eval_every=10**6)


@functools.cache
def size_of(width: int) -> int:
    return minillm.count_parameters(minillm.ModelConfig(layers=2, heads=2, width=width)).total


def loss_of(flops: float, width: int) -> float:
    lr = round(0.02 * (64 / width) ** 0.5, 3)
    try:
        config = replace(COMMON, out=out / f"{flops:.2g}-{width}", flops=float(flops), width=width, learning_rate=lr)
        loss = minillm.train(config).validation.loss
    except minillm.UsageError as error:
        sys.exit(f"Error: {error}")
    print(f"{flops:.2g} FLOPs, width {width}: {size_of(width):,} parameters, loss {loss:.4f}", flush=True)
    return loss


def isoflop_curve(flops: float) -> dict[int, float]:
    """Return the loss for each model size. Start near 20 tokens per parameter, and add sizes to bracket the minimum."""
    middle = min(range(2, len(WIDTHS) - 1), key=lambda n: abs(np.log(size_of(WIDTHS[n]) / (flops / 120) ** 0.5)))
    losses = {n: loss_of(flops, WIDTHS[n]) for n in range(middle - 2, middle + 2)}
    while True:
        best = min(losses, key=losses.__getitem__)
        if best in (0, len(WIDTHS) - 1):
            sys.exit(f"Error: at {flops:.2g} FLOPs the best width is at an end of WIDTHS. Choose a scale nearer to 1.")
        untried = [n for n in (best - 1, best + 1) if n not in losses]
        if not untried:
            return {size_of(WIDTHS[n]): losses[n] for n in sorted(losses)}
        losses[untried[0]] = loss_of(flops, WIDTHS[untried[0]])


figure = Figure(figsize=(12, 3.8), layout="constrained")
curves, sizes, losses = figure.subplots(1, 3)
minima = []
for flops in BUDGETS:
    curve = isoflop_curve(flops)
    parabola = np.poly1d(np.polyfit(np.log(list(curve)), list(curve.values()), 2))
    grid = np.geomspace(min(curve), max(curve), 1000)
    fitted = parabola(np.log(grid))
    minima.append((grid[fitted.argmin()], fitted.min()))
    [line] = curves.semilogx(grid, fitted, label=f"{flops:.2g}")
    curves.plot(list(curve), list(curve.values()), "o", color=line.get_color())
    curves.plot(*minima[-1], "k*", markersize=10)
curves.set(xlabel="parameters", ylabel="loss (nats per byte)", title="Each budget has a best size")
curves.legend(title="FLOPs", loc="lower left", fontsize=9)

# A power law is a straight line in log-log space.
size_law, loss_law = (np.poly1d(np.polyfit(np.log(BUDGETS), np.log(y), 1)) for y in np.transpose(minima))
larger = 3 * BUDGETS[-1]
best_size, predicted = np.exp(size_law(np.log(larger))), np.exp(loss_law(np.log(larger)))
width = min(range(8, 400, 4), key=lambda width: abs(24 * width**2 + 283 * width - best_size))  # `size_of` as a formula
reached = loss_of(larger, width)

span = np.array([BUDGETS[0], larger])
panels = (sizes, size_law, size_of(width), "best size"), (losses, loss_law, reached, "loss")
for (axes, law, checked, name), found in zip(panels, np.transpose(minima), strict=True):
    axes.loglog(span, np.exp(law(np.log(span))), "k--", label="the fit")
    axes.plot(BUDGETS, found, "k*", markersize=10, label="each budget's minimum")
    axes.plot(larger, checked, "ro", label="trained afterwards")
    axes.set(xlabel="FLOPs", ylabel=name, title=f"As FLOPs to the power {law[1]:.3f}")
    axes.set_xticks([*BUDGETS, larger], [f"{flops:.2g}" for flops in (*BUDGETS, larger)])
    axes.set_xticks([], minor=True)
losses.yaxis.set_minor_formatter("{x:.2f}")
losses.legend()
figure.savefig(out / "scaling-law.png", dpi=110)
print(f"The best size grows as compute to the power {size_law[1]:.2f}; Chinchilla's is 0.5. See {out}/scaling-law.png")
print(f"At {larger:.2g} FLOPs: predicted {predicted:.4f}, reached {reached:.4f} ({reached / predicted - 1:+.1%})")
