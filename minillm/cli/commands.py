"""Each command: turn flags into a library call, and print what it returns."""

import contextlib
import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import jax

import minillm
from minillm.cli import runtime, terminal, views
from minillm.cli.parser import MODEL_FLAGS, given
from minillm.errors import flag, require
from minillm.storage.sources import on_device, read
from minillm.training.config import TrainConfig, model_config, resolve, vocab_size

FILTERS = ("temperature", "top_k", "top_p", "min_p")
MOST_SHOWN = 10**6  # characters


def present(args: Namespace, result: Any, view: Callable[[Any], None]) -> None:
    if args.json:
        print(json.dumps(asdict(result)))
    else:
        view(result)


def corpus(args: Namespace) -> Any:
    return minillm.Corpus.from_files(args.data, **given(args, ["text_field", "encoding"]))


def train(args: Namespace) -> None:
    config = TrainConfig(**given(args, [field.name for field in fields(TrainConfig)]))
    resolved = resolve(config)
    # Each CPU device repeats the optimizer's work on its own copy of the state, which pays only for narrow models.
    if not runtime.join_hosts(args) and (config.shard == "fsdp" or (not config.init and resolved.width < 512)):
        runtime.split_cpu(resolved.batch_size // resolved.accumulate)
    with terminal.progress() as progress:
        result = minillm.train(config, progress=progress)
    present(args, result, lambda result: views.training(result, resolved.steps))


def evaluate(args: Namespace) -> None:
    require(args.data, "eval needs --data: the files or folders to score.")
    require(not (args.show and args.json), "--show prints text, so it cannot go with --json. Use --per-token FILE.")
    several_hosts, data = runtime.join_hosts(args), corpus(args)
    fits = data.survey.characters <= MOST_SHOWN
    require(fits or not args.show, f"--show prints at most {MOST_SHOWN:,} characters. Use --per-token FILE.")
    checkpoint, shown = read(args.model), []
    if not several_hosts:
        runtime.split_cpu(args.batch_size, 4 * minillm.count_parameters(checkpoint.model).total)
    checkpoint = on_device(checkpoint, args.dtype)
    with _per_token_file(args.per_token, data) as write, terminal.progress() as progress:

        def on_token(score: Any) -> None:
            write(json.dumps(vars(score)) + "\n")
            if args.show:
                shown.append(score)

        result = minillm.perplexity(
            checkpoint,
            data,
            start_token=not args.no_start_token,
            on_token=on_token if args.show or args.per_token else None,
            progress=progress,
            **given(args, ["window", "stride", "batch_size"]),
        )
    if args.show:
        views.surprise(shown, checkpoint.tokenizer)
    present(args, result, lambda result: views.evaluation(result, args.dtype))


@contextlib.contextmanager
def _per_token_file(name: str | None, data: Any) -> Iterator[Callable[[str], object]]:
    """Written aside, so that a failure leaves an earlier file of that name as it was."""
    if name is None or jax.process_index():
        yield lambda line: None
        return
    path = Path(name)
    require(path.resolve() not in data.files, f"--per-token {path} would overwrite the data. Choose another name.")
    require(path.is_file() or not path.exists(), f"--per-token {path} must name an ordinary file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.partial")
    try:
        with aside.open("w") as file:
            yield file.write
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def strategy(args: Namespace) -> Any:
    groups = given(args, ["greedy"]), given(args, ["beams", "length_penalty"]), given(args, [*FILTERS, "seed"])
    used = [flag(next(iter(group))) for group in groups if group]
    require(len(used) < 2, f"{' and '.join(used)} belong to different strategies. Use greedy, beams or sampling.")
    if groups[1]:
        require(args.beams is not None, "--length-penalty ranks beams. Add --beams N.")
        return minillm.Beam(width=args.beams, **given(args, ["length_penalty"]))
    return minillm.Greedy() if args.greedy else minillm.Sample(**given(args, FILTERS))


def generate(args: Namespace) -> None:
    names = ["max_new_tokens", "seed", "no_repeat_ngram", "repetition_penalty", "stop", "speculative"]
    options, prompts = given(args, names) | {"strategy": strategy(args)}, args.prompt or [""]
    checkpoint = minillm.load(args.model, dtype=args.dtype)
    if args.json:
        completions = map(asdict, minillm.generate(checkpoint, prompts, **options))
        print(json.dumps({"completions": [{k: v for k, v in c.items() if v is not None} for c in completions]}))
    elif len(prompts) > 1:
        views.completions(minillm.generate(checkpoint, prompts, **options))
    else:
        views.streamed(prompts[0], minillm.stream(checkpoint, prompts[0], **options))


def predict(args: Namespace) -> None:
    sample = minillm.Sample(**given(args, FILTERS))
    result = minillm.predict(minillm.load(args.model, dtype=args.dtype), args.prompt, strategy=sample, top=args.top)
    present(args, result, lambda result: views.prediction(result, filtered=bool(given(args, FILTERS))))


def params(args: Namespace) -> None:
    config = resolve(TrainConfig(init=args.model, **given(args, MODEL_FLAGS)))
    if args.model:
        base = read(args.model).model.config
        for name in given(args, ["vocab_size", "context"]):
            require(getattr(args, name) == getattr(base, name), f"The model has its own {name}. Drop {flag(name)}.")
        model = model_config(config, base.vocab_size, base)
    else:
        require(not args.tokenizer or args.vocab_size is None, "Give --tokenizer or --vocab-size, not both.")
        model = replace(model_config(config, vocab_size(config.tokenizer)), **given(args, ["vocab_size"]))
    present(args, minillm.count_parameters(model), views.parameters)


def tokenize(args: Namespace) -> None:
    present(args, minillm.tokenize(args.text, minillm.load_tokenizer(args.tokenizer)), views.tokenization)


def compare(args: Namespace) -> None:
    for name in given(args, ["text_field", "encoding"]):
        require(args.data, f"{flag(name)} needs --data.")
    with terminal.progress() as progress:
        result = minillm.compare(args.models, args.data and corpus(args), progress=progress)
    present(args, result, views.comparison)


def export(args: Namespace) -> None:
    minillm.export(read(args.model), args.out)
    print(terminal.printable(f"Wrote {args.out}."))


def plot(args: Namespace) -> None:
    from minillm.cli import plots  # matplotlib is slow to import

    plots.draw(args)
    print(terminal.printable(f"Wrote {args.out}."))


COMMANDS = {"eval": evaluate} | {
    f.__name__: f for f in (train, generate, predict, params, tokenize, compare, export, plot)
}


def run(args: Namespace) -> None:
    runtime.cache_compilations()
    with runtime.leaving_if_a_host_is_lost():
        COMMANDS[args.command](args)
