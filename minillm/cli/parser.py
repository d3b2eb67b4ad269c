"""The commands and their flags. This module does not import JAX, so help and usage errors appear immediately."""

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
TRAIN_GROUPS = {  # the sections of `train --help`, each keyed by its first field in TrainConfig
    "data": "data",
    "out": "run setup",
    "tokenizer": "model",
    "future_layers": "future encoder and multi-token prediction",
    "steps": "training length and optimizer",
    "eval_every": "validation and checkpoints",
    "shard": "memory and speed",
}
TASK_FLAGS = ("limit", "shots", "shots_from")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any):
        # This formatter does not wrap the epilog, so its example command can be copied.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:  # raise the error in the subcommand's parser, which can suggest one of its own flags
            flags, typed = self._option_string_actions, unknown[0].split("=")[0]
            if not typed.startswith("-"):
                before = "".join(f", such as {name}" for name in ("--data", "--prompt") if name in flags)
                self.error(f"{unknown[0]!r} needs a flag before it{before}")
            close = difflib.get_close_matches({"--lr": "--learning-rate"}.get(typed, typed), flags, n=1)
            self.error(f"Unknown argument {unknown[0]}" + (f"; the closest flag is {close[0]}" if close else ""))
        return parsed, unknown


class Once(argparse.Action):
    """Reject a repeated flag. By default, argparse keeps the last value, which would silently drop part of the data."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, name: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(
                f"{name} is given twice. Give it once; --prompt-field takes several fields, separated by spaces"
            )
        setattr(namespace, self.dest, value)


def text(argument: str) -> str:
    """Decode an argument as UTF-8 in any locale. Python stores bytes that the locale cannot decode as surrogates."""
    return argument.encode(errors="surrogateescape").decode()


text.__name__ = "UTF-8 text"  # argparse uses this name in its error message


def add_settings(parser: Parser, names: Iterable[str], **explanations: str) -> None:
    """Add a flag for each named field of TrainConfig. `explanations` overrides the fields' help texts."""
    known = {field.name: field for field in fields(TrainConfig)}
    for name in names:
        kind: Any = (get_args(known[name].type) or [known[name].type])[0]
        options: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}
        options |= {"metavar": "FRACTION"} if name in ("warm_up", "decay") else {}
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


def add_data(parser: Parser, more: str) -> None:
    explanation = "the evaluation data: text, JSON, CSV or Parquet files, folders of them, or wikitext-2:test"
    add_settings(parser, ["data", *READING_FLAGS], data=explanation + more)


def add_task_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--limit", type=int, metavar="N", help="score only the first N examples of the task (default: all)")
    add("--shots", type=int, metavar="N", help="the number of few-shot examples before each question (default: 0)")
    add(
        "--shots-from",
        metavar="FILE",
        help="the file of few-shot examples (default: the task's first examples, which are then not scored)",
    )


def add_filters(parser: Parser) -> None:
    group = parser.add_argument_group("sampling filters, in the order applied")
    group.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="the sampling temperature; lower is less random, and 0 is greedy (default: 1)",
    )
    group.add_argument(
        "--top-k", type=int, metavar="K", help="top-k sampling: keep the K most likely tokens (default: off)"
    )
    group.add_argument(
        "--top-p",
        type=float,
        metavar="P",
        help="nucleus sampling: keep the most likely tokens until their total probability reaches P (default: off)",
    )
    group.add_argument(
        "--min-p",
        type=float,
        metavar="P",
        help="min-p sampling: keep tokens at least P times as likely as the most likely token (default: off)",
    )


def add_decoding(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="the maximum number of tokens to generate "
        "(default: 100, or the rest of the context for a model trained on separate examples)",
    )
    add(
        "--greedy",
        action="store_true",
        default=None,
        help="greedy decoding: always take the most likely token (default: sampling)",
    )
    add("--beams", type=int, metavar="N", help="beam search with N beams (num_beams; default: sampling)")
    add(
        "--length-penalty",
        type=float,
        metavar="X",
        help="the length penalty: beams are ranked by logprob / length^X (default: 1)",
    )
    add("--seed", type=int, metavar="N", help="the random seed for sampling (default: a new seed each time)")
    add(
        "--no-repeat-ngram",
        type=int,
        metavar="N",
        help="never repeat an n-gram of N tokens (no_repeat_ngram_size; default: off)",
    )
    add(
        "--repetition-penalty",
        type=float,
        metavar="X",
        help="the repetition penalty; above 1 discourages tokens that have already appeared (default: 1)",
    )
    add(
        "--stop",
        type=text,
        action="append",
        metavar="TEXT",
        help="a stop sequence: end the output before this text; may be repeated (default: none)",
    )
    add(
        "--speculative",
        action="store_true",
        help="speculative decoding with the look-ahead heads: the same text in fewer forward passes (default: off)",
    )
    add_filters(parser)


def add_hosts(parser: Parser) -> None:
    group = parser.add_argument_group("distributed (multi-host) runs")
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="the coordinator (process 0) address, on a private network (default: none)",
    )
    group.add_argument(
        "--processes", type=int, metavar="N", help="the number of processes (world size; default: one process)"
    )
    group.add_argument(
        "--process-index", type=int, metavar="N", help="the index of this process, from 0 (rank; default: none)"
    )
    group.add_argument(
        "--distributed", action="store_true", help="detect the three flags above, on Slurm or a TPU pod (default: off)"
    )


def group_of_commands(parser: Parser, dest: str) -> Callable[..., Parser]:
    commands = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())

    def command(name: str, summary: str, example: str, *shared: str) -> Parser:
        new = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + ".", epilog=f"example:\n  {example}"
        )
        options: dict[str, dict[str, Any]] = {
            "model": {"metavar": "MODEL", "help": MODEL_HELP},
            "--json": {"action": "store_true", "help": "print the result as one JSON object (default: off)"},
            "--dtype": {
                "choices": DTYPES,
                "default": "float32",
                "help": "the inference precision; int8 quantization decodes fastest (default: float32)",
            },
            "--plain": {
                "action": "store_true",
                "help": "use the reference implementation, without the optional fast paths (default: off)",
            },
            "--prompt": {"type": text, "required": True, "metavar": "TEXT", "help": "the input text (required)"},
            "--out": {"required": True, "metavar": "FILE", "help": "the output file, .png or .svg (required)"},
        }
        for argument in shared:
            new.add_argument(argument, **options[argument])
        if name == "compare" or ("model" in shared and name != "export"):
            explanation = "load a checkpoint even if the current code gives different logits from it (default: off)"
            new.add_argument("--allow-changed-code", action="store_true", help=explanation)
        return new

    return command


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="minillm",
        description="Train, evaluate and sample GPT-2-style language models.",
        epilog="example:\n  minillm train --help",
    )
    parser.add_argument("--version", action="version", version=f"minillm {version('minillm')}")
    command = group_of_commands(parser, "command")

    train = command(
        "train",
        "train or fine-tune a model, or resume a run",
        "minillm train --preset micro --out checkpoints/guide",
        "--json",
    )
    group: Any = train
    for field in fields(TrainConfig):
        if field.name in TRAIN_GROUPS:
            group = train.add_argument_group(TRAIN_GROUPS[field.name])
        add_settings(group, [field.name])
    add_hosts(train)

    evaluate = command(
        "eval",
        "measure perplexity on your text",
        "minillm eval openai-community/gpt2 --data wikitext-2:test",
        "model",
        "--json",
        "--dtype",
        "--plain",
    )
    add_data(evaluate, " (required)")
    add = evaluate.add_argument
    add(
        "--window",
        type=int,
        metavar="N",
        help="the sliding window's size in tokens (default: the model's context length)",
    )
    add("--stride", type=int, metavar="N", help="the sliding window's stride in tokens (default: half the window)")
    add(
        "--no-start-token",
        action="store_true",
        help="do not put a start token (BOS) before each document (default: add it)",
    )
    add(
        "--end-token",
        action=argparse.BooleanOptionalAction,
        help="score the end token (EOS) of each document (default: only for a model trained from scratch on examples)",
    )
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="the batch size in windows, over all devices (default: chosen for the device)",
    )
    add(
        "--per-token",
        metavar="FILE",
        help="write each token's log-probability to a .csv or .jsonl file (default: none)",
    )
    add(
        "--per-word",
        metavar="FILE",
        help="write each word's surprisal in bits to a .csv or .jsonl file (default: none)",
    )
    add("--per-document", metavar="FILE", help="write each document's metrics to a .csv or .jsonl file (default: none)")
    add("--show", action="store_true", help="print the text, colored by each token's surprisal (default: off)")
    add_hosts(evaluate)

    task = command(
        "task",
        "measure accuracy on benchmarks, multiple-choice questions or prompt-completion examples",
        """echo '{"context": "Ice is", "choices": ["hot", "cold"], "answer": 1}' > task.jsonl\n"""
        "  minillm task openai-community/gpt2 --data task.jsonl",
        "model",
        "--json",
        "--dtype",
        "--plain",
    )
    add = task.add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="the task files or folders: a benchmark such as HellaSwag, or your own examples (required)",
    )
    add_task_options(task)
    add("--beams", type=int, metavar="N", help="answer prompts by beam search with N beams (default: greedy decoding)")
    add("--per-example", metavar="FILE", help="write each example's result to a .csv or .jsonl file (default: none)")
    add_settings(
        task,
        PAIR_FLAGS,
        text_field="with --prompt-field, the name or column number of the completion (default: detected)",
    )

    generate = command(
        "generate",
        "generate text from one or more prompts",
        'minillm generate openai-community/gpt2 --prompt "It was" --top-p 0.9',
        "model",
        "--json",
        "--dtype",
        "--plain",
    )
    generate.add_argument(
        "--prompt",
        type=text,
        action="append",
        metavar="TEXT",
        help="the text to continue; repeat the flag for a batch (default: standard input, if piped)",
    )
    generate.add_argument("--prompts", metavar="FILE", help="a text file with one prompt per line (default: none)")
    add_settings(generate, ["encoding"])
    generate.add_argument(
        "--samples",
        type=int,
        metavar="N",
        help="the number of completions per prompt (num_return_sequences; default: 1)",
    )
    add_decoding(generate)

    chat = command(
        "chat",
        "chat with a model that has a chat template",
        "minillm chat HuggingFaceTB/SmolLM2-135M-Instruct",
        "model",
        "--json",
        "--dtype",
        "--plain",
    )
    chat.add_argument(
        "--system", type=text, metavar="TEXT", help="the system prompt (default: the chat template's, if any)"
    )
    chat.add_argument(
        "--prompt",
        type=text,
        action="append",
        metavar="TEXT",
        help="reply to this one message and exit (default: interactive chat)",
    )
    add_decoding(chat)

    predict = command(
        "predict",
        "show the most likely next tokens",
        'minillm predict openai-community/gpt2 --prompt "The capital of France is"',
        "model",
        "--prompt",
        "--json",
        "--dtype",
        "--plain",
    )
    predict.add_argument("--top", type=int, default=10, metavar="N", help="the number of tokens to show (default: 10)")
    add_filters(predict)

    params = command(
        "params", "count the parameters of a model or an architecture exactly", "minillm params --preset gpt2", "--json"
    )
    params.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP + " (default: the preset)")
    params.add_argument("--vocab-size", type=int, metavar="N", help="the vocabulary size (default: the tokenizer's)")
    add_settings(params, MODEL_FLAGS)

    tokenize = command(
        "tokenize",
        "show how a text is split into tokens",
        'minillm tokenize "Hello, world" --tokenizer bytes',
        "--json",
    )
    tokenize.add_argument("text", type=text, metavar="TEXT", help="the text to tokenize")
    tokenize.add_argument(
        "--tokenizer", default="gpt2", help="the tokenizer: gpt2, bytes, a tokenizer.json or a MODEL (default: gpt2)"
    )

    compare = command(
        "compare",
        "compare models on the same data",
        "minillm compare openai-community/gpt2 distilbert/distilgpt2 --data wikitext-2:test",
        "--json",
        "--plain",
    )
    compare.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    add_data(compare, ", or task files (default: use each run's final validation results)")
    add_task_options(compare)
    compare.add_argument(
        "--checkpoints", action="store_true", help="score every saved checkpoint of each run (default: off)"
    )
    compare.add_argument(
        "--out", metavar="FILE", help="with --checkpoints, plot the scores to a .png or .svg file (default: none)"
    )

    export = command(
        "export",
        "export a model for transformers or llama.cpp",
        "minillm export checkpoints/guide --out guide-hf",
        "model",
    )
    export.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="a new folder for transformers, or a .gguf file for llama.cpp (required)",
    )
    export.add_argument(
        "--quantize", choices=["q8_0"], help="quantize a GGUF file's matrices to 8 bits (default: no quantization)"
    )

    plot = group_of_commands(
        command("plot", "plot training curves or a model's internals", "minillm plot positions --out positions.png"),
        "kind",
    )
    plot(
        "temperature",
        "the next-token distribution and its entropy, at several temperatures",
        'minillm plot temperature openai-community/gpt2 --prompt "It was" --out temperature.png',
        "model",
        "--prompt",
        "--out",
    )
    plot(
        "positions",
        "sinusoidal position encodings, and a RoPE attention score against distance",
        "minillm plot positions --out positions.png",
        "--out",
    )
    plot(
        "layers",
        "the future encoder's weight on each layer at each token",
        "minillm train --preset micro --future-layers 1 --out checkpoints/encoder\n"
        '  minillm plot layers checkpoints/encoder --prompt "The value of the" --out layers.png',
        "model",
        "--prompt",
        "--out",
    )
    attention = plot(
        "attention",
        "one layer's attention weights, for up to 64 tokens and 32 heads",
        'minillm plot attention openai-community/gpt2 --layer 0 --prompt "The cat sat on the" --out attention.png',
        "model",
        "--prompt",
        "--out",
    )
    attention.add_argument("--layer", type=int, required=True, metavar="N", help="the layer index, from 0 (required)")
    plot(
        "lens",
        "the logit lens: each layer's most likely next token, for up to 64 tokens",
        'minillm plot lens openai-community/gpt2 --prompt "The cat sat on the" --out lens.png',
        "model",
        "--prompt",
        "--out",
    )
    curves = plot(
        "runs", "training and validation loss curves", "minillm plot runs checkpoints/guide --out curves.png", "--out"
    )
    curves.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    curves.add_argument("--log-x", action="store_true", help="use a logarithmic x axis (default: only for flops)")
    for drawing in curves, compare:
        drawing.add_argument(
            "--x", choices=["steps", "tokens", "flops", "seconds"], help="the plot's x axis (default: steps)"
        )
    return parser.parse_args(arguments or ["--help"])


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the flags among `names` that the user set, with their values."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}
