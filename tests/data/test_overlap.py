"""Validation text is never training text, however it is repeated."""

import random
import re
import textwrap
from collections import Counter

import pytest
from helpers import SMALL, documents, flags, write_rows

from minillm import Corpus, TrainConfig, UsageError, load, load_tokenizer, train
from minillm.training.validation_split import Texts

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdefghiklmnoprstu", k=RNG.randint(2, 8))) for _ in range(500)]
LINES = [" ".join(RNG.choices(WORDS, k=10)) for _ in range(600)]
POEMS = ["\n".join(LINES[n : n + 4]) for n in range(0, 600, 4)]
PARAGRAPHS = [poem.replace("\n", " ") for poem in POEMS]
CHINESE = ["".join(chr(0x4E00 + RNG.randrange(3000)) for _ in range(14)) for _ in range(600)]


def write(folder, **texts):
    for name, parts in texts.items():
        (folder / f"{name}.txt").write_text("\n".join(parts) + "\n", "utf-8")
    return [folder / f"{name}.txt" for name in texts]


def split(data, base=None, **settings):
    return Texts(TrainConfig(data=data, **settings)).split(None, base)


def twice(parts):
    return RNG.sample(parts * 2, 2 * len(parts))


@pytest.mark.parametrize(
    "texts",
    [
        dict(a=twice(LINES)),
        dict(a=twice([line[:26].strip() for line in LINES])),
        dict(a=twice(POEMS)),
        dict(a=twice(CHINESE)),
        dict(a=PARAGRAPHS, b=[textwrap.fill(x, 60) for x in PARAGRAPHS]),
        dict(train=LINES, valid=RNG.sample(LINES, 60)),
    ],
    ids=["lines", "short lines", "poems", "Chinese", "wrapped", "a copied split"],
)
def test_repeated_text_does_not_leak(tmp_path, caplog, texts):
    with caplog.at_level("INFO", "minillm"):
        sides = split(write(tmp_path, **texts))
    trained = " ".join(" ".join(documents(sides.train)).split())
    held_out = [line for text in documents(sides.val) for line in text.splitlines() if len(line) > 13]
    assert sum(line in trained for line in held_out) < 0.05 * len(held_out) and "Left out" in caplog.text
    assert sides.train.stats.characters > 0.7 * sum(len(x) for parts in texts.values() for x in parts)


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "Below is an instruction. Write a response that completes it well. " * 3 + x} for x in LINES],
        [{"prompt": "Translate this sentence into French, and keep its style: " + x, "completion": x} for x in LINES],
        [{"text": "".join(x if RNG.random() < 0.98 else "W" for x in "MKVLAAGIDT" * 20) + str(n)} for n in range(300)],
    ],
    ids=["template", "prompts", "proteins"],
)
def test_similar_examples_are_not_overlap(rows):
    sides = split(Corpus.from_rows(rows))
    assert sides.train.stats.count + sides.val.stats.count == len(rows)


def test_templated_lines_are_kept_and_a_few_lines_repeated_forever_are_an_error(tmp_path):
    lines = [f"{n * 7919} INFO the request was served from the cache without any error" for n in range(900)]
    sides = split(write(tmp_path, log=lines))
    assert sides.train.stats.characters + sides.val.stats.characters > 0.95 * len("\n".join(lines))
    with pytest.raises(UsageError, match="held-out text.*--val-data"):
        split(write(tmp_path, few=RNG.choices(LINES[:20], k=2000)))


def test_val_data_drops_nothing_and_the_warning_has_the_true_fraction(tmp_path, caplog):
    data, val = write(tmp_path, a=LINES[:500], b=RNG.sample(LINES[425:525], 100))
    assert documents(split(data, val_data=val).train) == [data.read_text()]
    assert any(f"{n}% of --val-data" in caplog.text for n in range(73, 78))


def test_the_examples_of_one_chat_stay_together_even_if_all_chats_begin_alike():
    def turns(n):
        said = ["Hello", "How can I help?", *LINES[6 * n : 6 * n + 6]]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]

    sides = split(Corpus.from_rows([{"messages": turns(n)[:end]} for n in range(100) for end in (4, 6, 8)]))
    trained, held = (Counter(x.turns[2]["content"] for x in side.documents()) for side in sides[:2])
    assert held and set(trained).isdisjoint(held) and set(held.values()) == {3}


@pytest.mark.parametrize("prompts", [1, 12])
def test_a_prompt_with_many_answers_is_always_trained_on(prompts):
    rows = [{"prompt": f"label {n * prompts // 600}:", "completion": line} for n, line in enumerate(LINES)]
    sides = split(Corpus.from_rows(rows))
    assert len({x.prompt for x in sides.train.documents()}) == prompts and 50 < sides.val.stats.count < 70


def test_init_asks_for_val_data_if_a_trained_file_is_read_another_way_and_eval_warns(cli, tmp_path):
    [names] = write(tmp_path, names=WORDS)
    table = write_rows(tmp_path / "a.jsonl", [{"text": a, "other": b} for a, b in zip(WORDS, LINES, strict=False)])
    base = load(train(TrainConfig(data=[names, table], out=tmp_path / "base", **SMALL | {"steps": 1})).run)
    for data, reading in (names, dict(lines=True)), (table, dict(text_field="other")):
        with pytest.raises(UsageError, match="trained on.*--val-data"):
            split(data, base, **reading)
    [new] = write(tmp_path, new=LINES)
    assert split(new, base).val.stats.characters
    assert "was trained on about" in cli("eval", tmp_path / "base", "--data", names, "--lines").err
    assert "was trained on" not in cli("eval", tmp_path / "base", "--data", new).err


def test_a_copy_of_the_base_models_text_is_recognized_with_other_line_breaks(cli, tmp_path):
    wrapped = [textwrap.fill(x, 50) for x in PARAGRAPHS]
    a, b, half, new = write(tmp_path, a=PARAGRAPHS[:100], b=wrapped[:100], half=wrapped[50:], new=wrapped[100:])
    base = load(train(TrainConfig(data=a, out=tmp_path / "base", **SMALL | {"steps": 1})).run)
    with pytest.raises(UsageError, match="other line breaks.*--val-data"):
        split(b, base)
    assert documents(split(b, base, val_data=new).val) == [new.read_text()]
    assert documents(split(a, base).val) == documents(split(a).val) and split(new, base).val.stats.characters
    fraction = re.search(r"trained on about (\d+)%", cli("eval", tmp_path / "base", "--data", half).err)
    assert 30 < int(fraction[1]) < 60  # half of it, less the part that was held out
    assert "was trained on" not in cli("eval", tmp_path / "base", "--data", new).err


def test_abbreviated_and_numbered_split_names(tmp_path):
    for names in ("a.trn", "a.dev", "a.tst"), ("train.en", "dev2010.en", "tst2013.en"):
        (folder := tmp_path / names[0].replace(".", "")).mkdir()
        for name in names:
            (folder / name).write_text(name)
        assert [documents(x) for x in (*split(folder)[:2], Corpus.from_files(folder))] == [[name] for name in names]


def test_the_plain_test_split_is_scored_alone_and_neither_is_trained_on(tmp_path, caplog):
    labels = "train", "test", "test_scaffolds", "valid"
    file = write_rows(tmp_path / "a.jsonl", [{"text": label, "split": label} for label in labels])
    with caplog.at_level("INFO", "minillm"):
        assert documents(Corpus.from_files(file).scored()) == ["test"] and "test_scaffolds" in caplog.text
    assert documents(split(file).train) == ["train"]


def test_a_source_of_weight_zero_does_not_shape_the_tokenizer(cli, tmp_path):
    files = write(tmp_path, a=LINES, b=CHINESE)
    settings = SMALL | dict(tokenizer="bpe:400", steps=1, out=tmp_path / "run")
    cli("train", "--data", *files, "--weights", 1, 0, *flags(**settings))
    assert all(piece.isascii() for piece in load_tokenizer(tmp_path / "run").pieces[256:])


def test_new_text_with_the_base_models_template_is_not_a_copy(tmp_path):
    def problems(seed):
        rng = random.Random(seed)
        template = "{} has {} apples and buys {} more at the market. How many apples are there in the basket now?"
        return [template.format(rng.choice(WORDS), rng.randrange(99), rng.randrange(99)) for _ in range(2000)]

    old, new, val = write(tmp_path, old=problems(0), new=problems(1), val=LINES)
    seen = split(old, val_data=val).seen
    assert seen.fraction_copied(Corpus.from_files(new)) < 0.05 < 0.9 < seen.fraction_copied(Corpus.from_files(old))
