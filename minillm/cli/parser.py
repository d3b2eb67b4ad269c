"""The commands and their flags. Nothing here imports JAX, so help and mistakes are answered at once."""

import argparse
import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from importlib.metadata import version
from typing import Any, NoReturn, get_args

from minillm.core.config import DTYPES
from minillm.errors import UsageError, flag
from minillm.training.config import CORE_DEFAULTS, FUTURE, SHAPE, TrainConfig

MODEL_HELP = "a run folder, a checkpoint, a Hugging Face folder, or a hub name such as openai-community/gpt2"
MODEL_FLAGS = ("preset", "tokenizer", *SHAPE, "context", "dropout", *FUTURE)
PAIR_FLAGS = ("text_field", "prompt_field", "encoding")
READING_FLAGS = (*PAIR_FLAGS, "lines")
TRAIN_GROUPS = {  # each by the field of TrainConfig that begins it
    "data": "the text",
    "out": "where to start",
    "tokenizer": "the model",
    "future_layers": "looking ahead",
    "steps": "the steps and the optimizer",
    "eval_every": "validating and saving",
    "shard": "memory and speed",
}
TASK_FLAGS = ("limit", "shots", "shots_from")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any):
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:  # refuse here, in the command that knows which flags could have been meant
            flags, typed = self._option_string_actions, unknown[0].split("=")[0]
            if not typed.startswith("-"):
                before = "".join(f", such as {name}" for name in ("--data", "--prompt") if name in flags)
                self.error(f"{unknown[0]!r} needs a flag before it{before}")
            close = difflib.get_close_matches({"--lr": "--learning-rate"}.get(typed, typed), flags, n=1)
            self.error(f"Unknown argument {unknown[0]}" + (f"; the closest flag is {close[0]}" if close else ""))
        return parsed, unknown


class Once(argparse.Action):
    """argparse would keep the last value of a repeated flag. For a field, that silently drops part of the data."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, name: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(
                f"{name} is given twice. Give it once; --prompt-field takes several fields, separated by spaces"
            )
        setattr(namespace, self.dest, value)


def text(argument: str) -> str:
    """Read as UTF-8 in any locale. Python holds bytes that the locale cannot decode as surrogates."""
    return argument.encode(errors="surrogateescape").decode()


text.__name__ = "UTF-8 text"  # argparse names the type in its message


def add_settings(parser: Parser, names: Iterable[str], **explanations: str) -> None:
    """Flags for fields of TrainConfig."""
    known = {field.name: field for field in fields(TrainConfig)}
    for name in names:
        kind: Any = (get_args(known[name].type) or [known[name].type])[0]
        options: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}
        options |= {"metavar": "SHARE"} if name in ("warm_up", "decay") else {}
        if name == "untied":
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is bool:
            options = {"action": "store_true", "default": None}
        elif name == "keep":
            options = {"metavar": "N|all"}
        elif name in ("out", "init"):
            options = {"metavar": "FOLDER" if name == "out" else "MODEL"}
        elif name in ("text_field", "prompt_field"):
            options = {"action": Once, "metavar": "FIELD", "nargs": "+" if name == "prompt_field" else None}
        elif choices := known[name].metadata["choices"]:
            options = {"choices": choices}
        elif name == "tokenizer":
            options = {}
        elif name == "weights":
            options = {"nargs": "+", "action": "extend", "type": float, "metavar": "W"}
        elif name in ("data", "val_data"):
            options = {"nargs": "+", "action": "extend", "metavar": "DATA"}
        explanation = explanations.get(name, known[name].metadata["help"])
        if name in CORE_DEFAULTS and "default:" not in explanation:
            explanation += f" (default: {CORE_DEFAULTS[name]})"
        parser.add_argument(flag(name), help=explanation, **options)


def add_data(parser: Parser, more: str = "") -> None:
    explanation = "text, JSON, CSV or Parquet files, folders of them, or wikitext-2:test"
    add_settings(parser, ["data", *READING_FLAGS], data=explanation + more)


def add_task_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--limit", type=int, metavar="N", help="score only the first N rows of the task")
    add("--shots", type=int, metavar="N", help="put N solved examples before each question")
    add("--shots-from", metavar="FILE", help="take them from here (default: the task's first rows, left unscored)")


def add_filters(parser: Parser) -> None:
    group = parser.add_argument_group("sampling, in the order applied")
    group.add_argument("--temperature", type=float, metavar="T", help="below 1 sharpens, above flattens, 0 is greedy")
    group.add_argument("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    group.add_argument("--top-p", type=float, metavar="P", help="keep the fewest likeliest tokens whose mass reaches P")
    group.add_argument("--min-p", type=float, metavar="P", help="keep tokens at least P times as likely as the best")


def add_decoding(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="default: 100 for a model of prose, else the rest of the context",
    )
    add("--greedy", action="store_true", default=None, help="always take the likeliest token, instead of sampling")
    add("--beams", type=int, metavar="N", help="search with N beams, instead of sampling")
    add("--length-penalty", type=float, metavar="X", help="beams rank by logprob / length^X (default: 1)")
    add("--seed", type=int, metavar="N", help="repeat a sample (default: a new one each time)")
    add("--no-repeat-ngram", type=int, metavar="N", help="never repeat N tokens in a row")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages tokens already seen")
    add("--stop", type=text, action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--speculative", action="store_true", help="draft with the look-ahead heads: the same text in fewer passes")
    add_filters(parser)


def add_hosts(parser: Parser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's address, on a private network")
    group.add_argument("--processes", type=int, metavar="N", help="how many processes take part")
    group.add_argument("--process-index", type=int, metavar="N", help="which of them this is, from 0")
    group.add_argument("--distributed", action="store_true", help="let JAX detect those three, on Slurm or a TPU pod")


def group_of_commands(parser: Parser, dest: str) -> Callable[..., Parser]:
    commands = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())

    def command(name: str, summary: str, *shared: str) -> Parser:
        new = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        options: dict[str, dict[str, Any]] = {
            "model": {"metavar": "MODEL", "help": MODEL_HELP},
            "--json": {"action": "store_true", "help": "print the result as one JSON object"},
            "--dtype": {
                "choices": DTYPES,
                "default": "float32",
                "help": "the arithmetic (default: float32); int8 decodes fastest",
            },
            "--plain": {"action": "store_true", "help": "run each formula whole, and no faster branch beside it"},
            "--prompt": {"type": text, "required": True, "metavar": "TEXT", "help": "the text so far"},
            "--out": {"required": True, "metavar": "FILE", "help": "a .png or .svg file"},
        }
        for argument in shared:
            new.add_argument(argument, **options[argument])
        if name == "compare" or ("model" in shared and name != "export"):
            explanation = "run the weights, though today's source computes something else from them"
            new.add_argument("--allow-changed-code", action="store_true", help=explanation)
        return new

    return command


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="minillm", description="Train, evaluate and sample GPT-2-style language models.")
    parser.add_argument("--version", action="version", version=f"minillm {version('minillm')}")
    command = group_of_commands(parser, "command")

    train = command("train", "train a model, or resume a run", "--json")
    group: Any = train
    for field in fields(TrainConfig):
        if field.name in TRAIN_GROUPS:
            group = train.add_argument_group(TRAIN_GROUPS[field.name])
        add_settings(group, [field.name])
    add_hosts(train)

    evaluate = command("eval", "measure perplexity on your text", "model", "--json", "--dtype", "--plain")
    add_data(evaluate)
    add = evaluate.add_argument
    add("--window", type=int, metavar="N", help="tokens fed at once (default: the model's context)")
    add("--stride", type=int, metavar="N", help="tokens between windows (default: half the window)")
    add("--no-start-token", action="store_true", help="do not put end-of-text before each document")
    add("--end-token", action=argparse.BooleanOptionalAction, help="score each document's end (default: as trained)")
    add("--batch-size", type=int, metavar="N", help="windows scored at once, over all devices")
    add("--per-token", metavar="FILE", help="write each target's log-probability, as .csv or JSON Lines")
    add("--per-word", metavar="FILE", help="write each word's surprisal in bits, likewise")
    add("--per-document", metavar="FILE", help="write each row with its figures, likewise")
    add("--show", action="store_true", help="print the text, coloured by surprise")
    add_hosts(evaluate)

    task = command("task", "score continuations and multiple choice", "model", "--json", "--dtype", "--plain")
    add = task.add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="a benchmark's files, or your own rows",
    )
    add_task_options(task)
    add("--beams", type=int, metavar="N", help="answer prompts by beam search with N beams (default: greedy decoding)")
    add("--per-example", metavar="FILE", help="write each row with its result, as .csv or JSON Lines")
    add_settings(task, PAIR_FLAGS, text_field="with --prompt-field, the field of a pair's completion")

    generate = command("generate", "continue one or more prompts", "model", "--json", "--dtype", "--plain")
    generate.add_argument(
        "--prompt", type=text, action="append", metavar="TEXT", help="repeat it for a batch (default: piped text)"
    )
    generate.add_argument("--prompts", metavar="FILE", help="a text file with a prompt on each line")
    add_settings(generate, ["encoding"])
    generate.add_argument("--samples", type=int, metavar="N", help="write this many for each prompt")
    add_decoding(generate)

    chat = command("chat", "talk to a model that has a chat template", "model", "--json", "--dtype", "--plain")
    chat.add_argument("--system", type=text, metavar="TEXT", help="a system turn, before the conversation")
    chat.add_argument("--prompt", type=text, action="append", metavar="TEXT", help="answer this alone, and leave")
    add_decoding(chat)

    predict = command("predict", "show the likeliest next tokens", "model", "--prompt", "--json", "--dtype", "--plain")
    predict.add_argument("--top", type=int, default=10, metavar="N", help="how many to show (default: 10)")
    add_filters(predict)

    params = command("params", "count the parameters of a model or a shape exactly", "--json")
    params.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    params.add_argument("--vocab-size", type=int, metavar="N", help="instead of the tokenizer's")
    add_settings(params, MODEL_FLAGS)

    tokenize = command("tokenize", "show how a text is cut into tokens", "--json")
    tokenize.add_argument("text", type=text, metavar="TEXT")
    tokenize.add_argument("--tokenizer", default="gpt2", help="gpt2 (the default), bytes, a tokenizer.json, or a MODEL")

    compare = command("compare", "set models side by side", "--json", "--plain")
    compare.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    add_data(compare, ", or task files")
    add_task_options(compare)
    compare.add_argument("--checkpoints", action="store_true", help="score every checkpoint that each run kept")
    compare.add_argument("--out", metavar="FILE", help="with --checkpoints, draw their curve in a .png or .svg file")

    export = command("export", "write a model for transformers or llama.cpp", "model")
    export.add_argument("--out", required=True, metavar="PATH", help="a new folder, or a file that ends in .gguf")
    export.add_argument("--quantize", choices=["q8_0"], help="store a GGUF file's matrices in 8 bits")

    plot = group_of_commands(command("plot", "draw a picture"), "kind")
    plot("temperature", "the next token at several temperatures, and its entropy", "model", "--prompt", "--out")
    plot("positions", "the sinusoid table, and a RoPE score against distance", "--out")
    plot("layers", "the future encoder's weight on each layer at each token", "model", "--prompt", "--out")
    attention = plot("attention", "a layer's heads, for up to 64 tokens and 32 heads", "model", "--prompt", "--out")
    attention.add_argument("--layer", type=int, required=True, metavar="N", help="which layer, from 0")
    plot("lens", "the likeliest next token after each layer, for up to 64 tokens", "model", "--prompt", "--out")
    curves = plot("runs", "training and validation curves", "--out")
    curves.add_argument("runs", nargs="+", metavar="RUN")
    curves.add_argument("--log-x", action="store_true", help="use a logarithmic x axis (default: only for flops)")
    for drawing in curves, compare:
        drawing.add_argument("--x", choices=["steps", "tokens", "flops", "seconds"], help="the axis (default: steps)")
    return parser.parse_args(arguments or ["--help"])


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The flags among `names` that the user set."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}
