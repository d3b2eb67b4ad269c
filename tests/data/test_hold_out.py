"""One rule, by content, decides what validates."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from helpers import BYTES, SMALL, documents, flags, write_rows
from hypothesis import given
from hypothesis import strategies as st

from minillm import Corpus, TrainConfig, UsageError, load, perplexity, save, train
from minillm.data import chunks
from minillm.data.batches import Batches
from minillm.data.example_batches import ExampleBatches
from minillm.data.store import TokenStore
from minillm.system.progress import quiet
from minillm.training.objectives import Objective, Validation
from minillm.training.validation_split import Texts


def book(name, lines):
    """No two lines are alike, and each has its number."""
    rng = random.Random(name)
    words = ("".join(f"w{rng.randrange(100, 1000)} " for _ in range(rng.randrange(14))) for _ in range(lines))
    return "".join(f"{name} {n} {middle}end\n" for n, middle in enumerate(words))


def write(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text)
    return [folder / f"{name}.txt" for name in texts]


def split(data, most=None, base=None):
    sides = Texts(TrainConfig(data=data)).split(most, base)
    return documents(sides.train), documents(sides.val)


def lines_of(texts):
    return Counter(line for text in texts for line in text.replace("<|endoftext|>", "\n").splitlines() if line)


@given(st.lists(st.tuples(st.text("abc \n", max_size=9), st.integers(1, 5)), min_size=1, max_size=60), st.randoms())
def test_any_rows_are_dealt_into_two_disjoint_sides_whatever_their_order(counted, rng):
    rows = [text for text, copies in counted for _ in range(copies)] + ["b", "c"]
    try:
        trained, held = split(Corpus.from_texts(rows))
    except UsageError as error:
        assert "--val-data" in str(error)
        return
    assert Counter(trained) + Counter(held) == Counter(rows) and held
    assert {text.strip() for text in trained}.isdisjoint(text.strip() for text in held)
    assert Counter(split(Corpus.from_texts(rng.sample(rows, len(rows))))[1]) == Counter(held)


@pytest.mark.parametrize("most", [None, 6000])
def test_every_source_gives_a_tenth_from_all_along_it(tmp_path, most):
    texts = dict(big=book("big", 7000), small=book("small", 700))
    trained, held = split(files := write(tmp_path, **texts), most)
    assert lines_of(trained) + lines_of(held) == lines_of(texts.values())
    assert sum(map(len, held)) <= (most or 10**6) and split(files[::-1], most)[1] == held[::-1]
    for text, part in zip(texts.values(), held, strict=True):
        assert len(part) == pytest.approx(most / 2 if most else len(text) / 10, rel=0.1)
        assert {3 * int(line.split()[1]) // text.count("\n") for line in part.splitlines()} == {0, 1, 2}


def test_a_held_out_question_is_no_training_prompt_and_sorted_labels_are_all_learnt():
    rows = [{"prompt": f"q{n // 3}", "completion": f"{n // 60} {n % 3}"} for n in range(600)]
    sides = Texts(TrainConfig(data=Corpus.from_rows(rows))).split(None, None)
    trained, held = (Counter(document.prompt for document in side.documents()) for side in sides[:2])
    assert set(trained).isdisjoint(held) and set((trained + held).values()) == {3} and 15 < len(held) < 25
    assert {text[0] for text in documents(sides.train)} == set("0123456789")


@pytest.mark.parametrize(
    "copy", ["{}\n", "\n\n{}", "<|endoftext|>{}<|endoftext|>", book("more", 5000) + "<|endoftext|>{}"]
)
def test_a_copy_falls_on_the_same_side(tmp_path, copy):
    text = book("first", 400).strip()
    trained, held = map(lines_of, split(write(tmp_path, a=text, b=copy.format(text))))
    assert set(trained).isdisjoint(held) and any(line.startswith("first") for line in held)


def test_repeats_between_markers_fall_on_one_side(tmp_path):
    rows = random.Random(0).choices([book(f"row{n}", 4) for n in range(80)], k=300)
    trained, held = (text.split("<|endoftext|>") for [text] in split(write(tmp_path, a="<|endoftext|>".join(rows))))
    assert set(trained) & set(held) <= {""} and Counter(filter(None, trained + held)) == Counter(rows)


@pytest.mark.parametrize(
    "text", [book("a", 900), book("a", 900).replace("\n", " "), book("a", 900).replace("\n", ". ")]
)
def test_units_do_not_depend_on_the_blocks_that_are_read(tmp_path, monkeypatch, text):
    [whole] = chunks.chunk_corpus(Corpus.from_texts(text)).values()
    for module in "files", "chunks":
        monkeypatch.setattr(f"minillm.data.{module}.BLOCK", 5000)
    [in_blocks] = chunks.chunk_corpus(Corpus.from_files(files := write(tmp_path, a=text))).values()
    assert list(whole.digests) == list(in_blocks.digests) and in_blocks.sizes.sum() == len(text)
    [trained], [held] = split(files)
    assert Counter(trained + held) == Counter(text) and len(held) == pytest.approx(len(text) / 10, rel=0.1)


@pytest.mark.parametrize("texts", [["a few words"], ["one line, again and again\n" * 100], ["yes", "no"] * 50])
def test_too_little_or_too_repetitive_a_text_is_refused(texts):
    with pytest.raises(UsageError, match="too small or too repetitive.*--val-data"):
        split(Corpus.from_texts(texts))


def test_a_huge_row_is_trained_on_and_many_tiny_sources_are_one(tmp_path):
    rows = ["x" * 4000, *map(str, range(1000, 2000))]
    trained, held = split(Corpus.from_texts(rows))
    assert rows[0] in trained and 190 < len(held) <= 200
    assert len(split(write(tmp_path, **{f"n{n}": f"note {n}" for n in range(10, 50)}))[1]) == 4


def test_a_source_without_a_validation_split_gives_its_tenth_beside_one_that_has(tmp_path):
    (tmp_path / "plays").mkdir()
    write(tmp_path / "plays", train=book("train", 99), val="the validation split")
    trained, held = split([*write(tmp_path, novel=book("novel", 400)), tmp_path / "plays"])
    assert (trained[1], held[0][:5], held[1]) == (book("train", 99), "novel", "the validation split")


def test_a_tuned_model_validates_only_on_what_no_run_before_it_was_trained_on(tmp_path):
    a, b, new = write(tmp_path, a=book("a", 400), b=book("b", 400), new=book("new", 100))
    base = load(train(TrainConfig(data=[a, b], hold_out=1500, out=tmp_path / "base", **SMALL | {"steps": 1})).run)
    seen = lines_of(split([a, b], 1500)[0])
    for data in [a], [b, a], [a, new]:
        assert set(seen).isdisjoint(lines_of(split(data, None, base)[1]))
    (both := tmp_path / "both.txt").write_text(a.read_text() + "<|endoftext|>" + new.read_text())
    assert sum(line.startswith("new") for line in lines_of(split([both], None, base)[1])) < 20

    tuning = TrainConfig(data=new, init=base, out=tmp_path / "tuned", steps=1, batch_size=8, dropout=0.1)
    save(load(train(tuning).run), tmp_path / "copy")
    assert set(seen).isdisjoint(lines_of(split([a], None, load(tmp_path / "copy"))[1]))
    whole = train(replace(tuning, data=a, val_data=b, out=tmp_path / "whole"))
    with pytest.raises(UsageError, match="trained on all of .*--val-data"):
        split([a], None, load(whole.run))


@given(st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any), st.integers(1, 9), st.booleans())
def test_each_source_gives_its_share_of_the_sequences(weights, size, pairs):
    def source(letter):
        rows = [{"prompt": letter, "completion": letter}] * 5 if pairs else [{"text": letter * 70}]
        return Corpus.from_rows(rows).sources["the rows"]

    store = TokenStore.cached(Corpus("three", {letter: source(letter) for letter in "abc"}), BYTES, quiet)
    kind = ExampleBatches if pairs else Batches
    batches, counts = kind(store, 8, size, 0, weights), Counter()
    for step in range(20):
        rows = store.at(batches.at(step)[0])[:, : 2 if pairs else 9]
        assert len(rows) == size and all(len(set(row) - {256}) == 1 for row in rows)
        counts.update(chr(row[1]) for row in rows)
    for letter, weight in zip("abc", weights, strict=True):
        assert counts[letter] == pytest.approx(20 * size * weight / sum(weights), abs=1)
        assert batches.epochs_of_sources(20)[letter] == counts[letter] / (5 if pairs else 7)
    assert (batches.per_epoch < kind(store, 8, size, 0, [1, 1, 1]).per_epoch) == (0 in weights)


def test_training_and_scoring_give_a_row_for_each_source(cli, tmp_path):
    files = write(tmp_path, z=book("z", 900), a=book("a", 100))
    command = "train", "--data", *files, *flags(**SMALL, out=tmp_path / "run"), "--weights"
    result = cli(*command, 3, 1, "--json").json
    assert [row["source"] for row in result["validation"]["sources"]] == list(map(str, files))
    big, small = result["source_epochs"].values()
    assert small / big == pytest.approx(3, rel=0.15)
    report = cli(*command, 6, 2).out
    assert f"{small:.2g} epochs of {files[1]}" in report and "Total" in report
    assert "--weights was" in cli(*command, 1, 1, status=2).err and "one for each" in cli(*command, 1, status=2).err

    rows = cli("eval", tmp_path / "run", "--data", *files, "--json").json["sources"]
    for row, file in zip(rows, files, strict=True):
        alone = vars(perplexity(load(tmp_path / "run"), file.read_text())) | {"source": str(file)}
        assert row == pytest.approx({name: alone[name] for name in row})


@pytest.mark.parametrize(("rise", "warns"), [(0.05, False), (0.2, True)])
def test_overfitting_is_a_rise_beyond_the_noise(prose, tmp_path, monkeypatch, caplog, rise, warns):
    losses = iter([2.0, 2.0 + rise])
    monkeypatch.setattr(Objective, "validate", lambda *_: Validation(next(losses), 0.1))
    train(TrainConfig(data=prose, out=tmp_path / "run", **SMALL, eval_every=10))
    assert ("overfitting" in caplog.text) == warns


def test_one_sources_split_field_says_nothing_of_another_source(tmp_path):
    def rows(name, *splits):
        return write_rows(tmp_path / name, [{"text": f"{name} {n}", "split": splits[n % 2]} for n in range(100)])

    marked, mine, tested = (
        rows("a.jsonl", "train", "dev"),
        rows("b.jsonl", None, None),
        rows("c.jsonl", "train", "test"),
    )
    assert list(Corpus.from_files([marked, mine, tested]).scored().stats.documents.values()) == [50, 100, 50]
    sides = Texts(TrainConfig(data=[marked, mine])).split(None, None)
    assert list(sides.val.stats.documents.values()) == [50, pytest.approx(10, abs=2)]
    with pytest.raises(UsageError, match="c.jsonl has no validation split"):
        Texts(TrainConfig(data=mine, val_data=tested))
