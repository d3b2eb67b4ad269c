"""The commands and their flags. This module does not import JAX, so help and usage errors appear immediately."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib.metadata import version
from typing import Any

from minillm.cli.arguments import Parser, add, add_settings
from minillm.core.config import DTYPES
from minillm.training.config import FUTURE, SHAPE, TrainConfig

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

# The arguments that several commands share, each with its help and its options.
MODEL, PROMPT, OUT = "model MODEL", "--prompt TEXT", "--out FILE"
SHARED: dict[str, tuple[str, dict[str, Any]]] = {
    MODEL: (MODEL_HELP, {}),
    PROMPT: ("the input text (required)", {"required": True}),
    OUT: ("the output file, .png or .svg (required)", {"required": True}),
    "--json": ("print the result as one JSON object (default: off)", {}),
    "--plain": ("use the reference implementation, without the optional fast paths (default: off)", {}),
    "--dtype": (
        "the inference precision; int8 quantization decodes fastest (default: float32)",
        {"choices": DTYPES, "default": "float32"},
    ),
}
INFERENCE = MODEL, "--json", "--dtype", "--plain"
INSPECTION = MODEL, PROMPT, OUT


def add_data(parser: Parser, more: str) -> None:
    explanation = "the evaluation data: text, JSON, CSV or Parquet files, folders of them, or wikitext-2:test"
    add_settings(parser, ["data", *READING_FLAGS], data=explanation + more)


def add_task_options(parser: Parser) -> None:
    add(parser, "--limit N", "score only the first N examples of the task (default: all)")
    add(parser, "--shots N", "the number of few-shot examples before each question (default: 0)")
    add(
        parser,
        "--shots-from FILE",
        "the file of few-shot examples (default: the task's first examples, which are then not scored)",
    )


def add_filters(parser: Parser) -> None:
    group = parser.add_argument_group("sampling filters, in the order applied")
    add(group, "--temperature T", "the sampling temperature; lower is less random, and 0 is greedy (default: 1)")
    add(group, "--top-k K", "top-k sampling: keep the K most likely tokens (default: off)")
    add(
        group,
        "--top-p P",
        "nucleus sampling: keep the most likely tokens until their total probability reaches P (default: off)",
    )
    add(
        group,
        "--min-p P",
        "min-p sampling: keep tokens at least P times as likely as the most likely token (default: off)",
    )


def add_decoding(parser: Parser) -> None:
    add(
        parser,
        "--max-new-tokens N",
        "the maximum number of tokens to generate "
        "(default: 100, or the rest of the context for a model trained on separate examples)",
    )
    add(parser, "--greedy", "greedy decoding: always take the most likely token (default: sampling)", default=None)
    add(parser, "--beams N", "beam search with N beams (num_beams; default: sampling)")
    add(parser, "--length-penalty X", "the length penalty: beams are ranked by logprob / length^X (default: 1)")
    add(parser, "--seed N", "the random seed for sampling (default: a new seed each time)")
    add(parser, "--no-repeat-ngram N", "never repeat an n-gram of N tokens (no_repeat_ngram_size; default: off)")
    add(
        parser,
        "--repetition-penalty X",
        "the repetition penalty; above 1 discourages tokens that have already appeared (default: 1)",
    )
    add(
        parser,
        "--stop TEXT",
        "a stop sequence: end the output before this text; may be repeated (default: none)",
        action="append",
    )
    add(
        parser,
        "--speculative",
        "speculative decoding with the look-ahead heads: the same text in fewer forward passes (default: off)",
    )
    add_filters(parser)


def add_hosts(parser: Parser) -> None:
    group = parser.add_argument_group("distributed (multi-host) runs")
    add(group, "--coordinator HOST:PORT", "the coordinator (process 0) address, on a private network (default: none)")
    add(group, "--processes N", "the number of processes (world size; default: one process)")
    add(group, "--process-index N", "the index of this process, from 0 (rank; default: none)")
    add(group, "--distributed", "detect the three flags above, on Slurm or a TPU pod (default: off)")


def group_of_commands(parser: Parser, dest: str) -> Callable[..., Parser]:
    commands = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())

    def command(name: str, summary: str, example: str, *shared: str) -> Parser:
        new = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + ".", epilog=f"example:\n  {example}"
        )
        for usage in shared:
            explanation, options = SHARED[usage]
            add(new, usage, explanation, **options)
        if name == "compare" or (MODEL in shared and name != "export"):
            explanation = "load a checkpoint even if the current code gives different logits from it (default: off)"
            add(new, "--allow-changed-code", explanation)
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
        *INFERENCE,
    )
    add_data(evaluate, " (required)")
    add(evaluate, "--window N", "the sliding window's size in tokens (default: the model's context length)")
    add(evaluate, "--stride N", "the sliding window's stride in tokens (default: half the window)")
    add(evaluate, "--no-start-token", "do not put a start token (BOS) before each document (default: add it)")
    add(
        evaluate,
        "--end-token",
        "score the end token (EOS) of each document (default: only for a model trained from scratch on examples)",
        action=argparse.BooleanOptionalAction,
    )
    add(evaluate, "--batch-size N", "the batch size in windows, over all devices (default: chosen for the device)")
    add(evaluate, "--per-token FILE", "write each token's log-probability to a .csv or .jsonl file (default: none)")
    add(evaluate, "--per-word FILE", "write each word's surprisal in bits to a .csv or .jsonl file (default: none)")
    add(evaluate, "--per-document FILE", "write each document's metrics to a .csv or .jsonl file (default: none)")
    add(evaluate, "--show", "print the text, colored by each token's surprisal (default: off)")
    add_hosts(evaluate)

    task = command(
        "task",
        "measure accuracy on benchmarks, multiple-choice questions or prompt-completion examples",
        """echo '{"context": "Ice is", "choices": ["hot", "cold"], "answer": 1}' > task.jsonl\n"""
        "  minillm task openai-community/gpt2 --data task.jsonl",
        *INFERENCE,
    )
    add(
        task,
        "--data FILE",
        "the task files or folders: a benchmark such as HellaSwag, or your own examples (required)",
        nargs="+",
        action="extend",
        required=True,
    )
    add_task_options(task)
    add(task, "--beams N", "answer prompts by beam search with N beams (default: greedy decoding)")
    add(task, "--per-example FILE", "write each example's result to a .csv or .jsonl file (default: none)")
    add_settings(
        task,
        PAIR_FLAGS,
        text_field="with --prompt-field, the name or column number of the completion (default: detected)",
    )

    generate = command(
        "generate",
        "generate text from one or more prompts",
        'minillm generate openai-community/gpt2 --prompt "It was" --top-p 0.9',
        *INFERENCE,
    )
    add(
        generate,
        "--prompt TEXT",
        "the text to continue; repeat the flag for a batch (default: standard input, if piped)",
        action="append",
    )
    add(generate, "--prompts FILE", "a text file with one prompt per line (default: none)")
    add_settings(generate, ["encoding"])
    add(generate, "--samples N", "the number of completions per prompt (num_return_sequences; default: 1)")
    add_decoding(generate)

    chat = command(
        "chat",
        "chat with a model that has a chat template",
        "minillm chat HuggingFaceTB/SmolLM2-135M-Instruct",
        *INFERENCE,
    )
    add(chat, "--system TEXT", "the system prompt (default: the chat template's, if any)")
    add(chat, "--prompt TEXT", "reply to this one message and exit (default: interactive chat)", action="append")
    add_decoding(chat)

    predict = command(
        "predict",
        "show the most likely next tokens",
        'minillm predict openai-community/gpt2 --prompt "The capital of France is"',
        *INFERENCE,
        PROMPT,
    )
    add(predict, "--top N", "the number of tokens to show (default: 10)", default=10)
    add_filters(predict)

    params = command(
        "params", "count the parameters of a model or an architecture exactly", "minillm params --preset gpt2", "--json"
    )
    add(params, "model MODEL", MODEL_HELP + " (default: the preset)", nargs="?")
    add(params, "--vocab-size N", "the vocabulary size (default: the tokenizer's)")
    add_settings(params, MODEL_FLAGS)

    tokenize = command(
        "tokenize",
        "show how a text is split into tokens",
        'minillm tokenize "Hello, world" --tokenizer bytes',
        "--json",
    )
    add(tokenize, "text TEXT", "the text to tokenize")
    add(
        tokenize,
        "--tokenizer TOKENIZER",
        "the tokenizer: gpt2, bytes, a tokenizer.json or a MODEL (default: gpt2)",
        default="gpt2",
    )

    compare = command(
        "compare",
        "compare models on the same data",
        "minillm compare openai-community/gpt2 distilbert/distilgpt2 --data wikitext-2:test",
        "--json",
        "--plain",
    )
    add(compare, "models MODEL", MODEL_HELP, nargs="+")
    add_data(compare, ", or task files (default: use each run's final validation results)")
    add_task_options(compare)
    add(compare, "--checkpoints", "score every saved checkpoint of each run (default: off)")
    add(compare, "--out FILE", "with --checkpoints, plot the scores to a .png or .svg file (default: none)")

    export = command(
        "export",
        "export a model for transformers or llama.cpp",
        "minillm export checkpoints/guide --out guide-hf",
        MODEL,
    )
    add(export, "--out PATH", "a new folder for transformers, or a .gguf file for llama.cpp (required)", required=True)
    add(export, "--quantize", "quantize a GGUF file's matrices to 8 bits (default: no quantization)", choices=["q8_0"])

    plot = group_of_commands(
        command("plot", "plot training curves or a model's internals", "minillm plot positions --out positions.png"),
        "kind",
    )
    plot(
        "temperature",
        "the next-token distribution and its entropy, at several temperatures",
        'minillm plot temperature openai-community/gpt2 --prompt "It was" --out temperature.png',
        *INSPECTION,
    )
    plot(
        "positions",
        "sinusoidal position encodings, and a RoPE attention score against distance",
        "minillm plot positions --out positions.png",
        OUT,
    )
    plot(
        "layers",
        "the future encoder's weight on each layer at each token",
        "minillm train --preset micro --future-layers 1 --out checkpoints/encoder\n"
        '  minillm plot layers checkpoints/encoder --prompt "The value of the" --out layers.png',
        *INSPECTION,
    )
    attention = plot(
        "attention",
        "one layer's attention weights, for up to 64 tokens and 32 heads",
        'minillm plot attention openai-community/gpt2 --layer 0 --prompt "The cat sat on the" --out attention.png',
        *INSPECTION,
    )
    add(attention, "--layer N", "the layer index, from 0 (required)", required=True)
    plot(
        "lens",
        "the logit lens: each layer's most likely next token, for up to 64 tokens",
        'minillm plot lens openai-community/gpt2 --prompt "The cat sat on the" --out lens.png',
        *INSPECTION,
    )
    curves = plot(
        "runs", "training and validation loss curves", "minillm plot runs checkpoints/guide --out curves.png", OUT
    )
    add(curves, "runs RUN", "a run folder", nargs="+")
    add(curves, "--log-x", "use a logarithmic x axis (default: only for flops)")
    for drawing in curves, compare:
        add(drawing, "--x", "the plot's x axis (default: steps)", choices=["steps", "tokens", "flops", "seconds"])
    return parser.parse_args(arguments or ["--help"])
