"""The commands. Each one turns its flags into a library call, and prints the result."""

import contextlib
import contextvars
import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import jax

import minillm
from minillm.cli import runtime, tables, views
from minillm.cli.arguments import given
from minillm.cli.parser import MODEL_FLAGS, PAIR_FLAGS, READING_FLAGS, TASK_FLAGS
from minillm.data.documents import read_prompts
from minillm.data.files import ReadOptions, find_files, holds_rows
from minillm.errors import flag, require
from minillm.storage import runs
from minillm.storage.loading import read_checkpoint, read_config
from minillm.system import hardware, progress
from minillm.system.progress import log
from minillm.training.config import TrainConfig, vocab_size
from minillm.training.presets import model_config, with_defaults

FILTERS = ("temperature", "top_k", "top_p", "min_p")
MAX_SHOWN_CHARACTERS = 10**6  # the most text that `eval --show` prints


def present(args: Namespace, result: Any, view: Callable[[Any], None]) -> None:
    if args.json:
        print(json.dumps(asdict(result)))
    else:
        view(result)


def train(args: Namespace) -> None:
    from minillm.training import minutes  # imported here so that the other commands do not import optax

    config = TrainConfig(**given(args, [field.name for field in fields(TrainConfig)]))
    sizes = config if config.minutes and not config.preset else with_defaults(config)  # --minutes picks sizes later
    if not (several_hosts := runtime.join_hosts(args)):
        # Each CPU device repeats the optimizer update on its own copy of the state, so using several devices is faster
        # only for narrow models.
        if config.shard == "fsdp" or config.drafts_only or _width(sizes) < 512:
            rows = sizes.batch_size and sizes.batch_size // (sizes.accumulate or 1)
            runtime.split_cpu(rows, 10**9 if config.drafts_only else 1)
        runtime.reuse_memory()
    context = contextvars.copy_context()
    context.run(minutes.COMMAND_BEGAN.set, args.began)
    result = context.run(minillm.train, config, progress=True)
    if jax.process_index() == 0:
        header = runs.read_header(runs.step_folder(Path(result.run), result.step))
        samples = None
        if not (several_hosts or args.json):
            with contextlib.suppress(minillm.UsageError, minillm.RunError):  # the model may not fit on one device
                samples = _sample(result, header)
        present(args, result, lambda _: views.training(result, header, samples))


def _sample(result: "minillm.TrainResult", header: dict) -> "list[minillm.Completion] | None":
    """Generate text for the training report: a validation prompt's completion, five examples, or a short text."""
    if header["chat_template"] and not result.example:
        return None
    checkpoint, context = minillm.load(result.run), header["model"]["context"]
    if result.example:
        return minillm.generate(checkpoint, result.example["prompt"], strategy=minillm.Greedy())
    if header["examples"]:
        return minillm.generate(checkpoint, "", samples=5, seed=0)
    return minillm.generate(checkpoint, "", max_new_tokens=min(60, context - 1) or 1, seed=0)


def _width(config: TrainConfig) -> int:
    with contextlib.suppress(minillm.UsageError):  # `train` will report the error, or resume from its own checkpoint
        return read_config(str(config.init)).width if config.init else config.width or 0
    return 512


def _load(args: Namespace) -> "minillm.Checkpoint":
    return minillm.load(args.model, dtype=args.dtype, plain=args.plain, allow_changed_code=args.allow_changed_code)


def _scoring_checkpoint(args: Namespace, rows: int | None = None, several_hosts: bool = False) -> "minillm.Checkpoint":
    if not several_hosts:
        config = read_config(args.model)
        runtime.split_cpu(rows, 48 * config.layers * config.width**2 + 4 * config.vocab_size * config.width)
        runtime.reuse_memory()
    return _load(args)


def evaluate(args: Namespace) -> None:
    require(args.data, "eval needs --data: the files or folders to score.")
    require(not (args.show and args.json), "--show cannot be combined with --json. Use --per-token FILE.")
    outputs = [
        Path(name).expanduser().resolve() for name in given(args, ["per_token", "per_word", "per_document"]).values()
    ]
    require(
        len(set(outputs)) == len(outputs),
        "Two of --per-token, --per-word and --per-document name the same file. Use a different file for each.",
    )
    several_hosts, data = runtime.join_hosts(args), minillm.Corpus.from_files(args.data, **given(args, READING_FLAGS))
    fits = data.stats.characters <= MAX_SHOWN_CHARACTERS
    require(fits or not args.show, f"--show prints at most {MAX_SHOWN_CHARACTERS:,} characters. Use --per-token FILE.")
    with (
        _record_writer(args, "per_token") as write,
        _record_writer(args, "per_word") as on_word,
        _record_writer(args, "per_document") as on_document,
    ):
        checkpoint, shown = _scoring_checkpoint(args, args.batch_size, several_hosts), []

        def on_token(score: Any) -> None:
            write(score)
            if args.show:
                shown.append(score)

        result = minillm.perplexity(
            checkpoint,
            data,
            start_token=not args.no_start_token,
            end_token=args.end_token,
            on_token=on_token if args.show or args.per_token else None,
            on_word=on_word if args.per_word else None,
            on_document=on_document if args.per_document else None,
            progress=True,
            **given(args, ["window", "stride", "batch_size"]),
        )
    if args.show:
        views.surprisal(shown, checkpoint.tokenizer.pieces)
    present(args, result, lambda result: views.evaluation(result, args.dtype))


def task(args: Namespace) -> None:
    with _record_writer(args, "per_example") as write:
        options = given(args, [*TASK_FLAGS, *PAIR_FLAGS, "beams"])
        checkpoint, on_example = _scoring_checkpoint(args), write if args.per_example else None
        result = minillm.evaluate_task(
            checkpoint, args.data, on_example=on_example, every_row=True, progress=True, **options
        )
    present(args, result, views.task)


def _input_paths(args: Namespace) -> list[Path]:
    names = filter(None, [*(args.data or ()), getattr(args, "shots_from", None)])
    paths = [path for name in names if (path := Path(name).expanduser()).exists()]
    reading = ReadOptions(encoding=args.encoding)  # a folder may hold links to files elsewhere
    return paths + [file for path in paths if path.is_dir() for file in find_files(str(path), reading, quiet=True)]


@contextlib.contextmanager
def _record_writer(args: Namespace, name: str) -> Iterator[Callable[[Any], object]]:
    """Yield a function that writes one record to the file named by the flag `name`, or does nothing if it is unset."""
    if getattr(args, name) is None or jax.distributed.is_initialized() and jax.process_index():
        yield lambda row: None
        return
    path = Path(getattr(args, name)).expanduser()
    runs.check_output(flag(name), path, _input_paths(args))
    with tables.writer(flag(name), path) as write:
        yield write


def strategy(args: Namespace) -> Any:
    groups = given(args, ["greedy"]), given(args, ["beams", "length_penalty"]), given(args, [*FILTERS, "seed"])
    used = [flag(next(iter(group))) for group in groups if group]
    require(
        len(used) < 2,
        f"{' and '.join(used)} belong to different strategies. Use only one of greedy, beams or sampling.",
    )
    if groups[1]:
        require(args.beams is not None, "--length-penalty applies only to beam search. Add --beams N.")
        return minillm.Beam(width=args.beams, **given(args, ["length_penalty"]))
    return minillm.Greedy() if args.greedy else minillm.Sample(**given(args, FILTERS))


def _decoding_options(args: Namespace) -> dict[str, Any]:
    names = ["max_new_tokens", "seed", "no_repeat_ngram", "repetition_penalty", "stop", "speculative"]
    return given(args, names) | {"strategy": strategy(args)}


def _print_completions(results: Iterable["minillm.Completion"]) -> None:
    print(json.dumps({"completions": [{k: v for k, v in asdict(x).items() if v is not None} for x in results]}))


def chat(args: Namespace) -> None:
    from minillm.cli.chat import answer, converse
    from minillm.generation.options import Options

    prompts = args.prompt or []
    require(len(prompts) < 2, "chat takes only one --prompt. For several turns, pipe in one message per line.")
    require(prompts or not args.json, "--json prints a single reply. Add --prompt.")
    options = Options(**_decoding_options(args))
    checkpoint = _load(args)
    turns = [] if args.system is None else [{"role": "system", "content": args.system}]
    turns += [{"role": "user", "content": prompt} for prompt in prompts]
    if args.json:
        _print_completions([minillm.chat(checkpoint, turns, **vars(options))])
    elif prompts:
        answer(checkpoint, turns, options)
    else:
        converse(checkpoint, turns, options)


def _prompts(args: Namespace) -> list[str]:
    if not args.prompts:
        require(not args.encoding, "--encoding applies only to a --prompts file. Remove --encoding.")
        return args.prompt or [runtime.piped_text()]
    require(not args.prompt, "--prompt and --prompts cannot be combined. Use only one of them.")
    path = Path(args.prompts).expanduser()
    require(
        path.is_file() and not holds_rows(path, ReadOptions()),
        f"--prompts {path} must be a text file, with a prompt on each line.",
    )
    prompts = read_prompts(path, ReadOptions(encoding=args.encoding))
    require(prompts, f"{path} contains no prompts. Write one prompt on each line.")
    return prompts


def generate(args: Namespace) -> None:
    options, prompts = _decoding_options(args), _prompts(args)
    is_a_list = bool(args.prompts) or args.samples is not None
    checkpoint = _load(args)
    if checkpoint.tokenizer.chat_template:
        log.info("This is a chat model, and `generate` only continues text. For a conversation, use `minillm chat`.")
    gap = "\t" * checkpoint.tokenizer.separator  # a tab separates the prompt from its completion
    if not (args.json or is_a_list or prompts[1:]):
        if args.dtype == "bfloat16" and hardware.platform() == "cpu":
            log.info("On a CPU, one prompt usually decodes faster in float32. For speed, use --dtype int8.")
        return views.streamed(prompts[0] + gap, minillm.stream(checkpoint, prompts[0], **options))
    results = minillm.generate(checkpoint, prompts, progress=True, **options, **given(args, ["samples"]))
    if args.json:
        return _print_completions(results)
    views.completions(results, is_a_list, gap)


def predict(args: Namespace) -> None:
    sample = minillm.Sample(**given(args, FILTERS))
    result = minillm.predict(_load(args), args.prompt, strategy=sample, top=args.top)
    present(args, result, lambda result: views.prediction(result, filtered=bool(given(args, FILTERS))))


def params(args: Namespace) -> None:
    config = with_defaults(TrainConfig(init=args.model, **given(args, MODEL_FLAGS)))
    if args.model:
        base = read_config(args.model)
        for name in given(args, ["vocab_size", "context"]):
            require(getattr(args, name) == getattr(base, name), f"The model's {name} is fixed. Remove {flag(name)}.")
        model = model_config(config, base)
    else:
        require(not args.tokenizer or args.vocab_size is None, "Give --tokenizer or --vocab-size, not both.")
        require(
            args.tokenizer != "symbols",
            "The vocabulary size of --tokenizer symbols depends on the data. Give --vocab-size, or a run folder.",
        )
        size = vocab_size(config.tokenizer) or minillm.load_tokenizer(args.tokenizer).vocab_size
        model = replace(model_config(config), vocab_size=size if args.vocab_size is None else args.vocab_size)
    present(args, minillm.count_parameters(model), lambda count: views.parameters(count, model))


def tokenize(args: Namespace) -> None:
    present(args, minillm.tokenize(args.text, minillm.load_tokenizer(args.tokenizer)), views.tokenization)


def compare(args: Namespace) -> None:
    require(
        args.checkpoints or not args.out, "--out plots each checkpoint's score. Add --checkpoints, or remove --out."
    )
    require(args.out or not args.x, "--x sets the plot's x axis. Add --out FILE, or remove --x.")
    with contextlib.ExitStack() as stack:
        if args.out:
            from minillm.cli import plots

            runs.check_output("--out", Path(args.out).expanduser(), _input_paths(args))
            figure = stack.enter_context(plots.picture(args.out))
            axes = {run: plots.x_values(run, args.x) for run in args.models}
        options = given(args, [*READING_FLAGS, *TASK_FLAGS, "checkpoints", "plain", "allow_changed_code"])
        result = minillm.compare(args.models, args.data, progress=True, **options)
        if args.out:
            plots.checkpoints(figure, result, axes, args.x)
    present(args, result, views.comparison)


def export(args: Namespace) -> None:
    minillm.export(read_checkpoint(args.model), args.out, quantize=args.quantize)
    print(progress.printable(f"Wrote {args.out}."))


def plot(args: Namespace) -> None:
    from minillm.cli import plots  # matplotlib is slow to import

    plots.draw(args)
    print(progress.printable(f"Wrote {args.out}."))


COMMANDS = {"eval": evaluate} | {
    f.__name__: f for f in (train, task, generate, chat, predict, params, tokenize, compare, export, plot)
}


def run(args: Namespace) -> None:
    runtime.cache_compilations()
    with runtime.remove_broken_cache_entries(), runtime.exit_on_lost_host():
        COMMANDS[args.command](args)
