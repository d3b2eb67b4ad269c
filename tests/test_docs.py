import re
import shlex
from pathlib import Path

import pytest

import minillm
from minillm.cli.parser import parse

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "checkpoints/README.md", *sorted(ROOT.glob("docs/*.md"))]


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
        assert not anchor or f"# {anchor}\n" in re.sub(r"(?<=\w),? ", "-", file.read_text("utf-8").lower()), target
        if file.suffix == ".py" and (name := re.fullmatch(r"`(\w+)`", label)):
            assert re.search(rf"(def|class) {name[1]}\b", file.read_text("utf-8")), label
    for words in commands(page):
        if words[:1] == ["minillm"]:
            assert parse(words[1:]).command == words[1]


def test_every_public_name_is_documented():
    page = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("python.md", "experiments.md"))
    assert [name for name in minillm.__all__ if not re.search(rf"\b{name}\b", page)] == []


@pytest.mark.slow
def test_the_guide_and_the_python_example_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program, *words in commands(ROOT / "docs/guide.md"):
        if program == "echo":
            Path(words[2]).write_text(words[0])
        else:
            assert cli(*words).out
    [example], names = blocks(ROOT / "docs/python.md", "python"), {}
    exec(example, names)
    assert names["logits"].shape[-1] == 1024 and names["completion"].text
    exec(blocks(ROOT / "docs/experiments.md", "python")[0], {})
    assert any('"z":' in file.read_text() for file in Path("checkpoints").glob("*/metrics.jsonl"))
