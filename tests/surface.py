"""What programs can rely on. `python tests/surface.py > tests/fixtures/released.txt` records it at a release."""

import contextlib
import dataclasses
import inspect
import io
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import minillm
from minillm.cli import parser
from minillm.cli.main import main

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"


def flags():
    with mock.patch.object(parser.Parser, "parse_args", lambda self, _: self):
        pending = [parser.parse([])]
    while pending:
        command = pending.pop()
        for action in command._actions:
            if isinstance(action.choices, dict):
                pending += action.choices.values()
                continue
            for name in action.option_strings or [action.metavar]:
                yield f"{command.prog} {name}"
                yield from (f"{command.prog} {name} {choice}" for choice in action.choices or ())


def arguments(name, function):
    """A positional argument is recorded with its place."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
            yield f"{name}({argument.name}=)"
        if argument.kind == argument.POSITIONAL_OR_KEYWORD:
            yield f"{name}({place}: {argument.name})"


def python_names():
    for name in minillm.__all__:
        value = getattr(minillm, name)
        yield name
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            yield from arguments(name, value)
    tokenizer = type(minillm.load_tokenizer("bytes"))
    for owner, names in [
        (minillm.GPT, "__init__ __call__ forward read logits inspect empty_caches look_ahead draft_logits guess_ahead"),
        (minillm.Block, "__init__ __call__"),
        (minillm.Attention, "__init__ __call__ attend"),
        (minillm.MLP, "__init__ __call__"),
        (minillm.Corpus, "from_files from_texts"),
        (tokenizer, "encode decode encode_prompt"),
    ]:
        for name in names.split():
            yield from arguments(f"{owner.__name__}.{name}", getattr(owner, name))


def fields(place, value):
    if isinstance(value, list):
        for item in value:
            yield from fields(place, item)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield f"{place}.{name}"
            yield from fields(f"{place}.{name}", inner)


def json_fields(scratch):
    run, text = shutil.copytree(FIXTURE / "run", scratch / "run"), FIXTURE / "text.txt"
    settings = json.loads((FIXTURE / "expected.json").read_text())["flags"]
    (task := scratch / "task.jsonl").write_text('{"id": 1, "context": "a", "choices": ["b", "c"], "answer": 0}')
    outputs = {f"--per-{unit}": scratch / f"{unit}s.jsonl" for unit in ("token", "document", "example")}
    per_token, per_document, per_example = outputs.items()
    for command in [
        ["train", "--data", text, "--out", run, *settings],
        ["eval", run, "--data", text, *per_token, *per_document],
        ["task", run, "--data", task, *per_example],
        ["generate", run, "--speculative", "--max-new-tokens", 3],
        ["predict", run, "--prompt", "the"],
        ["params", run],
        ["tokenize", "the", "--tokenizer", run],
        ["compare", run],
        ["compare", run, FIXTURE / "run", "--data", text, task],
    ]:
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
            assert main([*map(str, command), "--json"]) == 0
        yield from fields(f"{command[0]} --json ", json.loads(out.buffer.getvalue()))
    for file in *outputs.values(), run / "metrics.jsonl":
        yield from fields(f"{file.name} ", json.loads(file.read_text().splitlines()[-1]))


def surface(scratch):
    return {*flags(), *python_names(), *json_fields(scratch)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*sorted(surface(Path(folder))), sep="\n")
