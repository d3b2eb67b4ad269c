"""Held-out text is never trained on."""

import json

import pytest
from helpers import documents, write_rows

from minillm import Corpus, TrainConfig, UsageError
from minillm.training.validation_split import Texts


def write(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if name.endswith((".jsonl", ".json")) else name)


def sides(data, val_data=None):
    texts = Texts(TrainConfig(data=data, val_data=val_data))
    return [documents(corpus) if corpus.sources else [] for corpus in (texts.usable[0], texts.val)]


@pytest.mark.parametrize("words", ["train validation test", "training dev testing", "Train Val eval"])
@pytest.mark.parametrize(
    "layout",
    ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/a.txt", "tales.{}.txt", "{} set.txt", "{}set.txt", "{}.en"],
)
def test_splits_are_found_in_a_folder_or_a_list(tmp_path, caplog, layout, words):
    folder = tmp_path / "test" / "training"  # the folders above play no part
    train, validation, test = names = [layout.format(word) for word in words.split()]
    write(folder, *names, "README.md")
    caplog.set_level("INFO", "minillm")
    for data in [folder], sorted(folder.iterdir()):
        assert sides(data) == sides(data, data) == [[train], [validation]]
        assert sides(data, [folder / test]) == [[train], [test]]
        assert documents(Corpus.from_files(data)) == [test]
    assert f"Using the test split: {folder / test}." in caplog.text and "README.md" in caplog.text
    (folder / test).unlink()
    assert documents(Corpus.from_files(folder)) == [validation]


@pytest.mark.parametrize(
    ("trained", "left_out"),
    [
        (["train.txt"], ["test (1).txt"]),
        (["train-00000-of-00002-0fa3e9b1c2.txt"], ["test-00000-of-00001-77ab01cdef.txt"]),
        (["more.txt", "train.txt"], ["test.txt", "test_hard.txt"]),
        (["train_big.jsonl"], ["test_small.jsonl"]),
        (["train/driving-test.txt"], ["test/train-journey.txt"]),
        (["more.txt", "training/train.txt"], ["training/test.txt"]),
        (["README.md", "dev-diary.txt", "driving-test.txt", "train-journey.txt"], []),
        (["dev/tools.py", "src/train.py", "src/val.py", "test/test_app.py"], []),
    ],
)
def test_what_is_a_split_and_what_is_an_essay(tmp_path, trained, left_out):
    write(tmp_path, *trained, *left_out)
    assert sides([tmp_path]) == [trained, []]


def test_each_data_set_is_scored_on_its_own_best_split(tmp_path):
    write(tmp_path, "a/train.txt", "a/val.txt", "b/val.txt", "b/test.txt", "c.txt")
    assert documents(Corpus.from_files(sorted(tmp_path.iterdir()))) == ["a/val.txt", "b/test.txt", "c.txt"]


def test_a_missing_split_is_refused(tmp_path):
    write(tmp_path, "a/train.txt", "a/test.txt", "b/val.txt", "b/test.txt")
    with pytest.raises(UsageError, match="no validation split"):
        sides([tmp_path / "a"], [tmp_path / "a"])
    with pytest.raises(UsageError, match="only held-out splits"):
        sides([tmp_path / "b"])


def test_source_code_is_read_without_its_settings_and_fixtures(tmp_path):
    write(tmp_path, "app.py", "locales/en.json")
    (tmp_path / "events.jsonl").write_text('{"event": "click"}\n{"event": "view"}')
    (tmp_path / "tsconfig.json").write_text("{\n// strict\n}")
    assert sides([tmp_path]) == [["app.py"], []]


def test_token_ids_are_refused(tmp_path):
    write(tmp_path, "input.txt", "prepare.py", "train.bin", "val.bin")
    for source in tmp_path, tmp_path / "train.bin":
        with pytest.raises(UsageError, match="train.bin contains token ids.*input.txt"):
            sides([source])


@pytest.mark.parametrize(
    ("trained", "test"),
    [
        ("wiki.txt", "wiki-test.txt"),
        ("train_big.txt", "test.txt"),
        ("wiki/a.txt", "test/a.txt"),
        ("train.txt", "test_small.txt"),
        ("train.txt", "holdout.txt"),
        ("wikiTrain.txt", "wikiTest.txt"),
        ("news.jsonl", "web_test.jsonl"),
    ],
)
def test_a_test_file_is_left_out_of_training_and_scored_alone(tmp_path, trained, test):
    write(tmp_path, trained, test)
    assert sides([tmp_path]) == sides(Corpus.from_files(tmp_path)) == [[trained], []]
    assert documents(Corpus.from_files(tmp_path)) == [test]
    assert sides([tmp_path / test]) == [[test], []]  # alone, it is what was asked for


@pytest.mark.parametrize("names", ["wiki.txt test_small.txt", "a_train.txt b_test.txt", "wiki-big.txt wiki-test.txt"])
def test_a_name_that_could_mean_either_is_refused(tmp_path, names):
    write(tmp_path, *names.split())
    with pytest.raises(UsageError, match=f"{names.split()[1]} may be test data.*folder named test"):
        sides([tmp_path])


def test_a_training_split_elsewhere_makes_no_essay_a_test(tmp_path):
    write(tmp_path, *(names := ["essays/driving-test.txt", "plays/train.txt"]))
    assert sides([tmp_path]) == [names, []]


def test_rows_of_the_test_split_are_left_out_of_the_training_split(tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"text": x} for x in ("a long one", "b", "c ", "", "b")])
    write_rows(tmp_path / "test.jsonl", [{"text": x} for x in ("b", "c", "")])
    assert sides([tmp_path]) == [["a long one", ""], []]


def test_rows_are_of_the_split_that_they_name(tmp_path):
    named = zip("abcdec", ["train", None, "Test", "dev", "other", "train"], strict=True)
    file = write_rows(tmp_path / "all.jsonl", [{"text": text, "split": split} for text, split in named])
    assert sides([file]) == sides([file], [file]) == [["a", "b", "e"], ["d"]]
    assert documents(Corpus.from_files(file).scored()) == ["c"]


@pytest.mark.parametrize("nothing", [[], (), "", iter([])])
def test_an_empty_list_of_files_is_refused(nothing):
    for name in "data", "val_data":
        with pytest.raises(UsageError, match="names no file"):
            TrainConfig(**{name: nothing})
