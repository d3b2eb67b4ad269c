import dataclasses
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROSE, read_rows

import minillm
from minillm.cli.parser import parse
from minillm.training.presets import PRESETS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "checkpoints/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    return [shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_what_they_name_and_commands_parse(page):
    for label, target in re.findall(r"\[([^][]*)\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = target.partition("#")
        file = page.parent / (path or page.name)
        assert file.exists(), target
        assert not anchor or f"# {anchor}\n" in re.sub(r"(?<=\w)[,:]? ", "-", file.read_text("utf-8").lower()), target
        if file.suffix == ".py" and (name := re.fullmatch(r"`(\w+)`", label)):
            assert re.search(rf"(def|class) {name[1]}\b", file.read_text("utf-8")), label
    for words in commands(page):
        if words[:1] == ["minillm"]:
            assert parse(words[1 : -2 if ">" in words else None]).command == words[1]


@pytest.mark.parametrize("name", minillm.__all__)
def test_every_public_name_has_a_line_with_its_options_or_fields(name):
    lines = "".join(
        (ROOT / "docs" / page).read_text("utf-8") for page in ("reference.md", "experiments.md")
    ).splitlines()
    code_in = [set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", line)))) for line in lines]
    thing, parts = getattr(minillm, name), set()
    if inspect.isfunction(thing) and name not in ("stream", "chat"):  # those two have generate's
        parts = {key for key, x in inspect.signature(thing).parameters.items() if x.kind is x.KEYWORD_ONLY}
    elif dataclasses.is_dataclass(thing) and not name.endswith("Config"):
        parts = {field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")}
    assert any({name, *parts} <= words for words in code_in)


def test_every_flag_in_the_manual_exists(capsys):
    known = set()
    commands = ["train", "eval", "task", "generate", "chat", "predict", "params", "compare", "export"]
    commands += ["plot attention", "plot runs"]
    for command in commands:
        with pytest.raises(SystemExit):
            parse([*command.split(), "--help"])
        known |= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    others = " ".join(file.read_text("utf-8") for file in ROOT.glob("benchmarks/*.py"))
    known |= {*re.findall(r'"(--[a-z-]+)"', others), "--jinja", "--upgrade", "--tasks"}  # and other programs'
    used = {flag for page in PAGES for flag in re.findall(r"`(--[a-z-]+)[ `]", page.read_text("utf-8"))}
    assert used - known == set()


@pytest.mark.slow
def test_the_guide_and_the_python_example_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program, *words in commands(ROOT / "docs/guide.md"):
        if program == "echo":
            Path(words[2]).write_text(words[0])
        else:
            assert cli(*words).out
    [example], names = blocks(ROOT / "docs/reference.md", "python"), {}
    exec(example, names)
    assert names["logits"].shape[-1] == 1024 and names["completion"].text
    exec(blocks(ROOT / "docs/experiments.md", "python")[0], {})
    assert any('"z":' in file.read_text() for file in Path("checkpoints").glob("*/metrics.jsonl"))


def run_commands(cli, lines):
    """Run a page's commands in the current folder, with shorter runs. Return each command's output."""
    outputs = []
    for program, *words in lines:
        words, target = (words[:-2], words[-1]) if ">" in words else (words, None)
        if program == "minillm":
            is_long = "--minutes" in words or "addition.csv" in words
            outputs.append(cli(*words, *(["--steps", 30] if is_long else [])).out)
        else:
            program = sys.executable if program == "python" else program
            outputs.append(subprocess.check_output([program, *words], encoding="utf-8"))
        assert outputs[-1]
        if target:
            Path(target).write_text(outputs[-1], "utf-8")
    return outputs


@pytest.mark.slow
def test_the_tutorial_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/seq2seq.md"
    assert "cecoli\tt͡ʃ e k o l i\n" in run_commands(cli, commands(page))
    assert Path("errors.csv").read_text("utf-8").count("TRUE") > 135  # of 142
    assert len(Path("new-names.txt").read_text("utf-8").splitlines()) >= 1000
    exec(blocks(page, "python")[0], {})
    [metrics] = Path("checkpoints").glob("names-*/metrics.jsonl")
    assert read_rows(metrics)[-1]["known"] > 0.5


@pytest.mark.slow
def test_the_quick_start_runs_in_order_with_local_files_for_its_downloads(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [words for words in commands(ROOT / "README.md") if words[0] not in ("make", "source")]
    for *_, target in (words for words in lines if words[0] == "curl"):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        for number, split in enumerate(["train", "dev", "test"]):
            words = [f"w{n}" for n in range(number, 600, 3)]
            table = "".join(f"{word}\t{' '.join(word)}\n" for word in words)
            Path(target.replace("#1", split)).write_text(table if "#1" in target else PROSE, "utf-8")
    local = [[str(trained) if "HuggingFaceTB/" in x else x for x in words] for words in lines if words[0] != "curl"]
    assert len(run_commands(cli, local)) == 6


def test_the_table_of_presets_has_their_values():
    rows = [line.strip("| ").split(" | ") for line in (ROOT / "docs/training.md").read_text("utf-8").splitlines()]
    [header] = [row for row in rows if row[0] == "`--preset`"]
    for name, preset in PRESETS.items():
        assert [f"`{name}`", *(str(getattr(preset, x.strip("`-").replace("-", "_"))) for x in header[1:])] in rows


def test_the_readme_lists_each_core_file_with_about_its_length():
    listed = dict(re.findall(r"(\w+\.py) +(\d+) ", (ROOT / "README.md").read_text("utf-8")))
    for file in (ROOT / "minillm/core").glob("[a-z]*.py"):
        assert int(listed[file.name]) == pytest.approx(len(file.read_text("utf-8").splitlines()), rel=0.2)
