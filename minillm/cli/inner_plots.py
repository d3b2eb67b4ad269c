"""Two plots of a model's internals on a prompt: one layer's attention weights, and the logit lens."""

import jax
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from minillm.checkpoint import Checkpoint
from minillm.errors import check_range, require
from minillm.model import GPT
from minillm.system.progress import quoted

MAX_TOKENS, MAX_HEADS = 64, 32
MAX_LABEL_LENGTH = 11  # in characters, including the quotes


def _tokens(checkpoint: Checkpoint, prompt: str) -> list[int]:
    tokens, room = checkpoint.tokenizer.encode_prompt(prompt), min(MAX_TOKENS, checkpoint.model.config.context)
    require(len(tokens) <= room, f"The plot shows at most {room} tokens, not {len(tokens):,}. Shorten --prompt.")
    return tokens


def _label(checkpoint: Checkpoint, token: int) -> str:
    label = quoted(checkpoint.tokenizer.piece(token))
    return label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…"


def attention(figure: Figure, checkpoint: Checkpoint, prompt: str, layer: int) -> None:
    config, tokens = checkpoint.model.config, _tokens(checkpoint, prompt)
    check_range("layer", layer, 0, config.layers - 1)
    require(config.heads <= MAX_HEADS, f"The plot shows at most {MAX_HEADS} heads. Use model.inspect in Python.")
    weights = jax.jit(lambda model, ids: model.inspect(ids).attention[layer][0])(checkpoint.model, np.array([tokens]))
    labels, columns = [_label(checkpoint, token) for token in tokens], min(config.heads, 3 if config.heads == 9 else 4)
    rows, side = -(-config.heads // columns), max(2.5, 0.9 + 0.115 * len(tokens))  # in inches
    figure.set_size_inches(max(5, columns * side + 1), rows * side + 0.6)
    shade = PowerNorm(0.5, vmin=0, vmax=1)  # on a linear scale, all but the largest weights would look white
    for head, table in enumerate(np.asarray(weights)):
        axes = figure.add_subplot(rows, columns, head + 1, title=f"head {layer}.{head}")
        image = axes.imshow(table, cmap="Blues", norm=shade, interpolation="nearest")
        axes.set_xticks(range(len(tokens)), labels, rotation=90)
        axes.set_yticks(range(len(tokens)), labels)
        axes.tick_params(labelsize=8, length=0)
    figure.colorbar(image, ax=figure.axes, label="weight", shrink=1 / rows)
    figure.suptitle(f"Layer {layer}: each row's token attends to the columns")


def lens(figure: Figure, checkpoint: Checkpoint, prompt: str) -> None:
    @jax.jit
    def likeliest(model: GPT, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        def decode(state: jax.Array) -> tuple[jax.Array, jax.Array]:
            probabilities = jax.nn.softmax(model.lens(state)[:, : checkpoint.tokenizer.vocab_size])
            return probabilities.argmax(-1), probabilities.max(-1)

        return jax.lax.map(decode, jax.numpy.concatenate(model.inspect(ids, attention=False).hidden_states))

    tokens = _tokens(checkpoint, prompt)
    best, probabilities = map(np.asarray, likeliest(checkpoint.model, np.array([tokens])))
    figure.set_size_inches(max(6, 2 + 0.8 * len(best)), max(2.5, 1.1 + 0.22 * len(tokens)))
    axes = figure.subplots()
    image = axes.imshow(probabilities.T, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    for (depth, position), token in np.ndenumerate(best):
        color = "white" if probabilities[depth, position] > 0.6 else "black"
        axes.text(depth, position, _label(checkpoint, token), ha="center", va="center", size=8, color=color)
    axes.set_xticks(range(len(best)), ["embedding", *(f"layer {layer}" for layer in range(len(best) - 1))], size=9)
    axes.set_yticks(range(len(tokens)), [_label(checkpoint, token) for token in tokens], size=9)
    axes.set_title("Logit lens: the most likely next token at each position and layer")
    figure.colorbar(image, label="probability", pad=0.01, aspect=40)
