"""Human-readable output for each result. Every view also works in a narrow terminal, without color, and in a pipe."""

import codecs
import math
import os
import shlex
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import minillm  # its types are quoted below, since importing them would slow down every command's startup
from minillm.system.progress import console, printable, quoted

if TYPE_CHECKING:
    from minillm.evaluation.comparison import Entry
    from minillm.evaluation.noise import Difference

# Each level has an upper bound in bits, a style, and a mark that replaces the style when color is unavailable.
SURPRISAL_LEVELS = [
    (2, "", ""),
    (5, "black on yellow", "¹"),
    (10, "black on dark_orange", "²"),
    (math.inf, "white on red", "³"),
]


def _has_color(out: Console) -> bool:
    return out.color_system is not None and not out.no_color


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table with the first column aligned left and the others right. Long cells wrap and are never cut off."""
    columns = (
        Column(printable(title), justify="right" if i else "left", overflow="fold") for i, title in enumerate(header)
    )
    table = Table(*columns, box=None, pad_edge=False, show_header=any(header))
    for row in rows:
        table.add_row(*map(printable, row))
    out = console()
    if not (out.is_terminal or "COLUMNS" in os.environ):  # a pipe has no width limit
        out.width = 10**4
    out.print(table)


def _format_number(value: float | None, digits: int = 2) -> str:
    return "too large" if value is None else f"{value:,.{digits}f}" if value < 1e9 else f"{value:.3g}"


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if type(value) is int else _format_number(value, 4)


def evaluation(result: "minillm.Evaluation", dtype: str) -> None:
    rows = [
        ("Perplexity", _format_number(result.perplexity)),
        ("Loss (nats per token)", _format_number(result.loss, 4)),
        *(
            [("Standard error of loss", _format_number(result.loss_stderr, 4))]
            if result.loss_stderr is not None
            else []
        ),
        ("Bits per byte", _cell(result.bits_per_byte)),
        *([("Word perplexity", _format_number(result.word_perplexity))] if result.word_perplexity else []),
    ]
    _table(["", ""], rows)
    if result.sources:
        parts: list = [*((part.source, part) for part in result.sources), ("Total", result)]
        cells = ([name, f"{x.tokens:,}", f"{x.bytes:,}", *map(_cell, (x.loss, x.bits_per_byte))] for name, x in parts)
        _table(["", "Tokens", "Bytes", "Loss", "Bits per byte"], cells)
    words = f", {result.words:,} words" if result.word_perplexity else ""
    print(f"Scored {result.tokens:,} tokens ({result.bytes:,} bytes{words}) in {dtype}:")
    ends = f"{'with' if result.start_token else 'no'} start token{', with end token' if result.end_token else ''}"
    print(f"window {result.window}, stride {result.stride}, {ends}.")


def task(result: "minillm.TaskResult") -> None:
    order = (
        "examples",
        "accuracy",
        "chance",
        "accuracy_stderr",
        "accuracy_normalized",
        "perplexity",
        "edit_distance",
        "token_error_rate",
    )
    labels = {name: name.replace("_", " ").replace("perplexity", "perplexity per example") for name in order}
    titles = {name: label.capitalize() for name, label in labels.items() if getattr(result, name) is not None}
    if not result.files:
        return _table(["", ""], ((title, _cell(getattr(result, name))) for name, title in titles.items()))
    folder = os.path.commonprefix(list(result.files)).rfind(os.sep) + 1
    parts = [*((file[folder:], part) for file, part in result.files.items()), ("Total", result)]
    rows = ([file, *(_cell(getattr(part, name)) for name in titles)] for file, part in parts)
    _table(["", *(title.removeprefix("Accuracy ").capitalize() for title in titles.values())], rows)


def training(result: "minillm.TrainResult", header: dict, samples: "list[minillm.Completion] | None") -> None:
    """Print the training report. `header` is the header of the run's last checkpoint."""
    from minillm.training.dataset import coverage

    run, steps, model = printable(shlex.quote(result.run)), result.steps, header["model"]
    print(f"{'Finished' if result.step == steps else 'Paused'} at step {result.step:,} of {steps:,} in {run}.")
    print(f"{result.parameters:,} parameters, {result.tokens:,} target tokens, {result.flops:.3g} FLOPs.")
    print(f"Trained for {coverage(result.epochs)}, at a throughput of {result.tokens_per_second:,.0f} tokens/s.")
    if len(result.source_epochs) > 1:
        for source, epochs in result.source_epochs.items():
            print(f"  {coverage(epochs)} of {printable(source)}")
    print(f"\nValidation of step {result.step:,}, on the full validation set")
    evaluation(result.validation, "float32")
    if result.val_exact is not None:
        print(f"Exact match with greedy decoding: {result.val_exact:.1%}.")
    if result.validation.window != model["context"]:
        print(
            f"`eval` defaults to window {model['context']}. For these results, add --window {result.validation.window}."
        )
    if drafts := result.drafts:
        print("\nDraft accuracy: how often each look-ahead head matches the model's own most likely token")
        _table(["Token", "Draft accuracy"], ([f"+{n}", f"{x:.1%}"] for n, x in enumerate(drafts.accuracy, 2)))
        print(
            f"Speculative decoding: {drafts.tokens_per_pass:.2f} tokens per forward pass, or more on repetitive text."
        )
    if result.best_step != result.step:
        print(f"Step {result.best_step:,} had the best validation result, so other commands load that checkpoint.")
    command = f"chat {run}" if header["chat_template"] else f'generate {run} --prompt "The"'
    if result.example:
        prompt = result.example["prompt"]
        command = f"generate {run} --prompt {_shell_quote(prompt if len(prompt) < 200 else 'YOUR PROMPT')} --greedy"
        for answer in samples or []:
            print(f"\nA validation prompt: {quoted(prompt[-200:])}")
            print(
                f"The model's answer:  {quoted(answer.text)}\n"
                f"A correct answer:    {quoted(result.example['completion'])}"
            )
    elif samples:
        print("\nSamples:" if samples[1:] else "\nA sample:", *(printable(x.text) for x in samples), sep="\n")
        if header["examples"]:
            command = f"generate {run} --samples 20"
        else:  # suggest the sample's first word as the prompt, since the model can generate it
            command = (
                f"generate {run} --prompt {_shell_quote(next(filter(str.isalpha, samples[0].text.split()), '')[:20])}"
            )
    if drafts and "--samples" not in command:
        command += " --speculative" if result.example else " --greedy --speculative"
    print(f"\nNext: minillm {command}")
    if result.step < steps:
        print("To resume training, run the same command without --pause-at.")


def _shell_quote(text: str) -> str:
    """Quote the text on a single line, for bash and zsh."""
    if text.isprintable():
        return shlex.quote(text)
    return "$" + quoted(text.replace("\\", "\\\\").replace("'", "\\'"))


def streamed(prompt: str, pieces: Iterable[str]) -> None:
    print(printable(prompt), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()


def completions(results: Sequence["minillm.Completion"], is_a_list: bool, gap: str) -> None:
    """Print the completions under numbered headings. With `is_a_list`, print one per line if none has a newline."""
    one_a_line = is_a_list and not any("\n" in result.prompt + result.text for result in results)
    for number, result in enumerate(results, 1):
        if not one_a_line:
            print(f"--- {number} of {len(results)} ---")
        print(printable(result.prompt + gap + result.text))


def parameters(count: "minillm.ParameterCount", config: "minillm.ModelConfig") -> None:
    groups = [(name, exact, count.estimate_groups.get(name, 0)) for name, exact in count.groups.items()]
    groups = [*(group for group in groups if any(group[1:])), ("total", count.total, count.estimate)]
    rows = [(name, f"{exact:,}", f"{guess:,}", f"{exact - guess:+,}") for name, exact, guess in groups]
    _table(["", "exact", "estimate", "difference"], rows)
    print(f"Without embeddings: {count.non_embedding:,}.")
    if not config.untied:
        print("The output matrix (LM head) is tied to the token embedding, so it adds no parameters.")
    print("The estimate, 12·L·D² + 2·V·D, assumes an untied output and leaves out norms, biases and positions.")
    matrices, width = 3 if config.block == "llama" else 2, config.width
    if (mlp := matrices * config.mlp_dim / width) != 8:
        print(f"It assumes 8·D² per MLP. This MLP has {matrices} matrices of D × {config.mlp_dim:,}: {mlp:.4g}·D².")
    if (attention := 2 + 2 * config.num_kv_heads / config.heads) != 4:
        print(f"It assumes 4·D² for attention. With {config.num_kv_heads} KV heads, attention has {attention:.4g}·D².")


def tokenization(result: "minillm.Tokenization") -> None:
    out = console()
    pieces = [quoted(piece)[1:-1] for piece in result.pieces]
    if _has_color(out):
        styles = "black on bright_cyan", "black on bright_yellow"
        out.print(Text.assemble(*((piece, styles[i % 2]) for i, piece in enumerate(pieces))), soft_wrap=True)
    else:
        print("|".join(pieces))
    print(*result.tokens)
    if result.tokens:
        sizes = f"{result.characters_per_token:.2f} characters and {result.words_per_token:.2f} words per token"
        print(f"{len(result.tokens):,} tokens; {sizes}.")


def prediction(result: "minillm.Prediction", filtered: bool) -> None:
    room = max(2, min(40, console().width - (42 if filtered else 30)))
    rows = []
    for candidate in result.candidates:
        bar = "█" * round(room * candidate.probability / result.candidates[0].probability)
        after = f"{candidate.sampling_probability:.1%}" if candidate.kept else "removed"
        rows.append(
            [quoted(candidate.piece), f"{candidate.probability:.1%}", *[after] * filtered, bar.ljust(room, "·")]
        )
    _table(["token", "model", *["filtered"] * filtered, ""], rows)
    print(
        f"Entropy {result.entropy:.3f} nats, like a choice among {math.exp(result.entropy):,.1f} equally likely tokens."
    )
    if filtered:
        print(f"The filters keep {result.kept:,} tokens, with an entropy of {result.sampling_entropy:.3f} nats.")
    for offset, candidates in enumerate(result.lookahead, 2):
        guesses = ", ".join(f"{quoted(guess.piece)} {guess.probability:.0%}" for guess in candidates[:3])
        print(f"Look-ahead, token {offset}: {guesses}")


def surprisal(scores: Sequence["minillm.TokenScore"], pieces: Sequence[bytes]) -> None:
    """Print the text, colored by surprisal. A character that spans several tokens gets the sum of their surprisals."""
    out, text, bits = console(), Text(), 0.0
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    for score, following in zip(scores, [*scores[1:], None], strict=True):
        last = following is None or following.document != score.document
        bits -= score.logprob / math.log(2)
        if piece := printable(decoder.decode(pieces[score.token], final=last)):
            _, style, mark = next(level for level in SURPRISAL_LEVELS if bits < level[0])
            text.append(piece if _has_color(out) else piece + mark, style)
            bits = 0.0
        text.append("\n\n" if last else "")
    text.append("Surprisal in bits: under 2 unmarked")
    for (low, _, _), (_, style, mark) in pairwise(SURPRISAL_LEVELS):
        text.append(", ").append(f"{low} or more{'' if _has_color(out) else mark}", style)
    out.print(text.append(".\n"), soft_wrap=True)


DIFFERENCE = "from the best", "95% interval"


def _difference(found: "Difference | None") -> list[str]:
    return [f"{found.value:+.4f}", f"{found.low:+.4f} to {found.high:+.4f}"] if found else ["-", "-"]


def _column(entry: "Entry") -> dict[str, str]:
    """Return one model's cells in the comparison table, keyed by their titles."""

    def cell(name: str, value: object) -> str:
        if name in ("data", "val_data", "init") and value:
            return str(value)[:6]  # the start of a hash
        return "-" if value is None else f"{value:,}" if type(value) is int else str(value)

    cells = entry.settings | {"parameters": entry.parameters, "step": entry.step}
    cells |= {"tokens trained": entry.tokens_trained, "FLOPs": entry.flops and f"{entry.flops:.3g}"}
    cells["perplexity"] = entry.result and _format_number(entry.result.perplexity)
    for name in "loss", "bits_per_byte":
        cells[name.replace("_", " ")] = entry.result and _cell(getattr(entry.result, name))
    if entry.task:
        shown = {name: value for name, value in vars(entry.task).items() if isinstance(value, float)}
        cells |= {f"accuracy on {file}": _format_number(part.accuracy, 4) for file, part in entry.task.files.items()}
        cells |= {f"task {name}".replace("_", " "): _format_number(value, 4) for name, value in shown.items()}
    cells.update(zip(DIFFERENCE, _difference(entry.difference), strict=True))
    return {name: cell(name, value) for name, value in cells.items()}


def comparison(result: "minillm.Comparison") -> None:
    columns, ranked = list(map(_column, result.models)), str(result.ranked_by).replace("_", " ")
    titles = [x for x in columns[0] if x not in DIFFERENCE or any(entry.difference for entry in result.models)]
    names = [entry.model.replace(os.sep, "/").rstrip("/") for entry in result.models]
    folder = os.path.commonprefix(names).rfind("/") + 1  # omit the common folder, to save space
    is_wide = len(columns) > 4
    if is_wide:  # print one row per model, with only the main metrics; --json has the rest
        kept = [*result.models[0].settings, "parameters", "tokens trained", "FLOPs", "step", ranked, "task accuracy"]
        titles = [title for title in dict.fromkeys([*kept, *DIFFERENCE]) if title in titles]
    rows = [[name[folder:], *(x.get(title, "-") for title in titles)] for name, x in zip(names, columns, strict=True)]
    header, *body = [["", *titles], *rows] if is_wide else zip(["", *titles], *rows, strict=True)
    _table(header, body)
    if result.groups:
        print(f"\nRuns that differ only in their seed, by {ranked}")
        rows = []
        for group in result.groups:
            spread = "-" if group.spread is None else f"{group.spread:.4f}"
            models = ", ".join(name[folder:] for name in group.models)
            rows.append([models, f"{group.mean:.4f}", spread, *_difference(group.difference)])
        _table(["", "mean", "std dev", *DIFFERENCE], rows)
    print(printable(result.reason))
