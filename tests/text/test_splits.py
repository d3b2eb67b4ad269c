"""Held-out text is never trained on."""

import json

import pytest
from helpers import documents

from minillm import Corpus, UsageError
from minillm.text.files import ReadOptions
from minillm.text.splits import find_splits


def write(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if name.endswith((".jsonl", ".json")) else name)


def sides(data, val_data=()):
    groups = find_splits(list(map(str, data)), list(map(str, val_data)), ReadOptions())
    return [documents(corpus) if corpus.files else [] for corpus in Corpus.from_groups(groups, ReadOptions())]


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
        with pytest.raises(UsageError, match="train.bin holds token ids.*input.txt"):
            sides([source])


def test_a_copy_of_a_book_is_not_on_both_sides_of_the_hold_out():
    book = " ".join(map(str, range(500)))
    assert list(map(documents, Corpus.from_texts([book] * 2).split())) == [[book[:-188]], [book[-188:]]]


def test_repeats_are_dropped_only_if_they_would_leak():
    def split(answers):
        return list(map(documents, Corpus.from_rows({"prompt": "", "completion": x} for x in answers).split()))

    assert split("aabc") == [list("aab"), ["c"]]
    assert split("aaba") == [["a"], ["b"]]
    assert split(" a ") == [[" ", "a"], [" "]]
