"""The plots of `minillm plot`. They are drawn on a Figure without pyplot, so they need no display."""

import contextlib
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from minillm.checkpoint import Checkpoint
from minillm.cli import inner_plots
from minillm.core.positions import rope, sinusoids
from minillm.errors import require
from minillm.evaluation.comparison import Comparison
from minillm.generation.predict import entropy, next_logits, softmax, visible_tokens
from minillm.storage.loading import load, tokenizer_of
from minillm.storage.runs import check_output, progress_along, read_metrics, read_result, saved_steps
from minillm.system import disk
from minillm.system.progress import log, printable, quoted

MAX_TOKENS = 256  # the most tokens that the `layers` plot can label
EXACT_CURVES = ("val_exact", 1, "o-"), ("train_exact", 1, "--")  # the metric, its scale and its line style


@contextlib.contextmanager
def picture(name: str) -> Iterator[Figure]:
    out = Path(name).expanduser()
    require(out.suffix.lower() in (".png", ".svg"), f"--out {out} must end in .png or .svg.")
    check_output("--out", out)
    # Do not parse dollar signs in labels as math. Store an SVG's text as text, so that the viewer's fonts are used.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a PNG shows a box for a character that the font lacks
        figure = Figure(figsize=(10, 4), layout="constrained")
        yield figure
        with disk.new_file(out) as aside:
            figure.savefig(aside, dpi=120, format=out.suffix[1:].lower())


def draw(args: Namespace) -> None:
    with picture(args.out) as figure:
        if args.kind == "positions":
            positions(figure)
        elif args.kind == "runs":
            runs(figure, args.runs, args.x, args.log_x)
        else:
            checkpoint = load(args.model, allow_changed_code=args.allow_changed_code)
            if args.kind == "attention":
                inner_plots.attention(figure, checkpoint, args.prompt, args.layer)
            else:
                drawings = {"lens": inner_plots.lens, "layers": layers, "temperature": temperature}
                drawings[args.kind](figure, checkpoint, args.prompt)


def temperature(figure: Figure, checkpoint: Checkpoint, prompt: str) -> None:
    logits = next_logits(checkpoint, prompt)[0]
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    best, sweep = np.argsort(-logits)[:8], np.linspace(0.05, 3, 60)
    right.plot(sweep, [entropy(softmax(logits / value)) for value in sweep], color="black")
    for index, value in enumerate([0.5, 1, 1.5, 2]):
        probabilities = softmax(logits / value)
        left.bar(np.arange(len(best)) + (index - 1.5) / 5, probabilities[best], 1 / 5, label=f"T = {value}")
        right.plot(value, entropy(probabilities), "o")
    left.set_xticks(range(len(best)), [quoted(checkpoint.tokenizer.piece(token)) for token in best], rotation=30)
    left.set(ylabel="probability", title=f"After {'…' * (len(prompt) > 40)}{quoted(prompt[-40:])}")
    left.legend()
    right.axhline(np.log(len(logits)), color="grey", linestyle=":", label="uniform")
    right.set(xlabel="temperature", ylabel="entropy (nats)", title="Entropy against temperature")
    right.legend(loc="lower right")


def positions(figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    distances, size = jnp.arange(128), 64
    table = left.imshow(sinusoids(distances, size), aspect="auto", cmap="RdBu_r", interpolation="nearest")
    figure.colorbar(table)
    left.set(xlabel="dimension", ylabel="position", title="Sinusoids")
    vectors = jnp.ones((len(distances), size))
    for key_at, style in (0, "-"), (500, "."):
        query, key = rope(vectors, key_at + distances), rope(vectors, jnp.full_like(distances, key_at))
        right.plot(distances, (query * key).sum(-1) / size**0.5, style, markersize=4, label=f"key at position {key_at}")
    right.set(
        xlabel="distance from key to query", ylabel="score, with q = k = 1", title="RoPE depends only on distance"
    )
    right.legend()


def layers(figure: Figure, checkpoint: Checkpoint, prompt: str) -> None:
    model, tokens = checkpoint.model, visible_tokens(checkpoint, prompt)
    require(model.config.future, "This model has no future encoder. Train one with --lookahead or --future-layers.")
    require(len(tokens) <= MAX_TOKENS, f"The plot shows at most {MAX_TOKENS} tokens. Shorten --prompt.")
    read = jax.jit(lambda model, ids: model.inspect(ids, attention=False).depth_weights[0])
    weights = read(model, np.array([tokens]))
    figure.set_figwidth(max(10, len(tokens) / 5))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(weights.T, aspect="auto", origin="lower", vmin=0), label="weight")
    axes.set_xticks(range(len(tokens)), [quoted(checkpoint.tokenizer.piece(token)) for token in tokens], rotation=90)
    depths = range(model.config.layers + 1)
    axes.set_yticks(depths, [f"layer {depth - 1}" if depth else "embedding" for depth in depths])
    axes.set_title("The future encoder's weight on each layer, at each token")


def x_values(run: str, x: str | None) -> dict[int, float]:
    folder = Path(run).expanduser()
    require(read_metrics(folder), f"{run} has no steps yet. Train it further before plotting.")
    places = progress_along(folder, x or "steps")
    require(places, f"{run} did not record its {x}. Use --x steps.")
    return places


def _label_x(axes: Axes, x: str | None, is_log: bool) -> None:
    axes.set_xlabel(x or "steps")
    if is_log:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        # The default labels need math text, which is turned off.
        # Ticks between the powers of ten are labeled only if there is room.
        ticks = LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,), numticks=6)
        axes.xaxis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter=NullFormatter())


def runs(figure: Figure, folders: Sequence[str], x: str | None, log_x: bool) -> None:
    is_log = log_x or x == "flops"
    metrics = {folder: read_metrics(Path(folder).expanduser()) for folder in folders}
    has_pairs = any("val_exact" in row for rows in metrics.values() for row in rows)
    left, right, *third = figure.subplots(1, 3 if has_pairs else 2, sharex=True)
    right.sharey(left)
    saved = [folder for folder in folders if saved_steps(Path(folder).expanduser())]
    per_byte = len({tokenizer_of(folder).identity for folder in saved}) > 1
    if per_byte:
        log.info("These runs have different tokenizers, so their losses are plotted as bits per byte.")
    lines = []
    for folder in folders:
        places, unit = x_values(folder, x), _bits_per_byte_factor(folder) if per_byte else 1
        rows = [row for row in metrics[folder] if row["step"] in places]
        points = np.array([(places[row["step"]], unit * row["loss"]) for row in rows], float)
        edges = np.unique((np.geomspace if is_log else np.linspace)(1, len(points), 100).astype(int))
        lines += left.plot(*np.array([group.mean(0) for group in np.split(points, edges[:-1])]).T)  # smoothed
        curves = [(right, "val_loss", unit, "o-"), *((axes, *x) for axes in third for x in EXACT_CURVES)]
        for axes, name, scale, style in curves:
            measured = [(places[row["step"]], scale * row[name]) for row in rows if name in row]
            axes.plot(*np.array(measured, float).reshape(-1, 2).T, style, markersize=3, color=lines[-1].get_color())
    for axes in third:
        axes.set(ylabel="val_exact (solid), train_exact (dashed)", ylim=(-0.03, 1.03))
    for axes, title in zip([left, right, *third], ["Training", "Validation", "Exact match"], strict=False):
        axes.set_title(title)
        _label_x(axes, x, is_log)
    left.set_ylabel("bits per byte" if per_byte else "loss (nats per token)")
    right.legend(lines, map(printable, folders))


def _bits_per_byte_factor(run: str) -> float:
    """Return the factor that converts nats per token to bits per byte, from a finished run's validation text."""
    validation = read_result(Path(run).expanduser()).get("validation", {})
    require(
        validation,
        f"The runs have different tokenizers, so they can be compared only after {run} finishes. Plot each separately.",
    )
    require(
        validation["bits_per_byte"],
        f"{run} has no bits per byte, because its tokenizer cannot encode all of its text. Plot it separately.",
    )
    return validation["tokens"] / validation["bytes"] / np.log(2)


def checkpoints(figure: Figure, result: Comparison, places: dict[str, dict[int, float]], x: str | None) -> None:
    require(result.ranked_by, result.reason)
    axes, measure, lines = figure.subplots(), str(result.ranked_by), []
    for run, place in places.items():
        kept = [entry for entry in result.models if Path(entry.model).parent == Path(run) and entry.step in place]
        points = sorted((float(place[entry.step]), getattr(entry.result or entry.task, measure)) for entry in kept)
        lines += axes.plot(*np.reshape(points, (-1, 2)).T, "o-")
    _label_x(axes, x, x == "flops")
    axes.set(ylabel=measure.replace("_", " "), title="The score of each saved checkpoint")
    axes.legend(lines, map(printable, places))
