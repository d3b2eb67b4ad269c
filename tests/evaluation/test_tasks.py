import copy
import math

import numpy as np
import pytest
from helpers import BYTES, next_logprobs, random_checkpoint, random_model, read_rows, write_rows
from hypothesis import example, given
from hypothesis import strategies as st

from minillm import Checkpoint, UsageError, compare, evaluate_task, load, save, score
from minillm.evaluation import packing
from minillm.evaluation.continuations import score_pairs, together
from minillm.tokenization.tokenizer import Tokenizer

ROWS = [
    {"id": "a", "context": "the cat sat on the", "continuation": "mat"},
    {"context": "the cat sat on the ", "continuation": "park"},
    {"context": "a dog ran in the", "choices": ["mat.", "park."], "answer": 1},
    {"context": "we read", "choices": ["g", "good books. the cat sat"], "answer": 1},
]


@given(st.lists(st.tuples(st.text("ab ", max_size=40), st.text("ab ", min_size=1, max_size=5)), min_size=1, max_size=9))
@example([("ab b" * 10, " ab")])  # longer than the context
def test_scores_equal_a_token_by_token_scorer(pairs):
    checkpoint, pairs = random_checkpoint(positions="learned"), [p for p in pairs if len(p[0]) - len(p[0].rstrip()) < 9]
    for (context, continuation), result in zip(pairs, score(checkpoint, pairs), strict=True):
        count = len(context + continuation) - len(context.rstrip())
        ids = ([256] * (not context.strip()) + list((context + continuation).encode()))[-33:]
        steps = [(next_logprobs(checkpoint.model, ids[:n]), ids[n]) for n in range(-count, 0)]
        assert (result.tokens, result.greedy) == (count, all(logprobs.argmax() == token for logprobs, token in steps))
        assert result.logprob == pytest.approx(sum(logprobs[token] for logprobs, token in steps), abs=1e-4)


def test_a_word_is_never_certain_for_want_of_a_token():
    checkpoint = Checkpoint(random_model(vocab_size=259), Tokenizer.from_merged([b" b", b"ab"]))
    spaced, unspaced = score(checkpoint, [("a ", "b"), ("a", " b")])
    assert spaced == unspaced and spaced.tokens == 1 and spaced.logprob < -1
    with pytest.raises(UsageError, match="Pair 1.*merges"):
        score_pairs(checkpoint, [("a", "b")], together, progress=False)


def test_a_tasks_figures_follow_from_its_examples(cli, trained, tmp_path):
    file = write_rows(tmp_path / "task.jsonl", ROWS)
    result = cli("task", trained, "--data", file, "--per-example", tmp_path / "rows.jsonl", "--json").json
    rows = read_rows(tmp_path / "rows.jsonl")
    assert [(row["correct"], row["correct_normalized"]) for row in rows] == [
        (True, None),
        (False, None),
        (True, True),
        (False, False),
    ]
    assert (rows[0]["id"], rows[3]["source"]) == ("a", f"{file}:4") and "id" not in rows[1]
    logprobs = [s.logprob for s in score(load(trained), [("the cat sat on the", word) for word in (" mat", " park")])]
    expected = dict(examples=4, accuracy=0.5, accuracy_stderr=math.sqrt(0.25 / 3), accuracy_normalized=0.5)
    assert result.pop("files") == {}
    assert result.pop("edit_distance") is result.pop("token_error_rate") is None
    assert result == pytest.approx(
        expected | dict(perplexity=math.exp(-np.mean(logprobs)), chance=0.25),
        rel=1e-4,
    )
    first = evaluate_task(load(trained), iter(ROWS), limit=1)
    assert (first.examples, first.accuracy, first.accuracy_stderr, first.accuracy_normalized) == (1, 1, None, None)
    assert "Accuracy normalized" in cli("task", trained, "--data", file).out

    save(random_checkpoint(), tmp_path / "random")
    ranking = compare([tmp_path / "random", trained], write_rows(file, ROWS[:1] * 3 + ROWS[1:2]))
    assert (ranking.ranked_by, [entry.task.accuracy for entry in ranking.models]) == ("accuracy", [0.75, 0])


def test_one_space_joins_the_parts():
    rows, scores = [{"context": x, "continuation": y} for x, y in [("a", "b"), ("a", " b"), ("a ", "b")]], []
    evaluate_task(random_checkpoint(), rows, on_example=scores.append)
    expected = score(random_checkpoint(), [("a", " b")])[0].logprob
    assert [example.logprobs[0] for example in scores] == pytest.approx([expected] * 3)


def test_normalizing_divides_by_characters():
    uniform = random_checkpoint(scale=0.0)  # every byte costs the same, and é has two
    result = evaluate_task(uniform, [{"context": "", "choices": ["é", "abc"], "answer": 1}])
    assert (result.accuracy, result.accuracy_normalized, result.perplexity) == (0, 1, None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"continuation": "a"}, "no field 'context'"),
        ({"context": "a"}, "either"),
        ({"context": "a", "continuation": ""}, "empty"),
        ({"context": "a", "choices": "bc", "answer": 0}, "must list"),
        ({"context": "a", "choices": ["b", 3], "answer": 0}, "not a string"),
        ({"context": "a", "choices": ["b", "c"], "answer": 2}, "from 0 to 1"),
        ({"context": "a", "choices": ["b", "c"], "answer": True}, "from 0 to 1"),
        ({"context": "a", "choices": ["b", "c"], "answer": 0.5}, "from 0 to 1"),
        ({"context": "a", "choices": ["b", "c"], "answer": "C"}, "from 0 to 1"),
        ({"context": "a", "choices": ["1", "2"], "answer": "1"}, "could be choice 1"),
        ({"context": "a", "choices": [" B", " A"], "answer": "B"}, "could be choice 1"),
        (["a", "b"], "not an object"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_before_any_scoring(tmp_path, row, message):
    with pytest.raises(UsageError, match=f"task.jsonl, line 5: .*{message}"):
        evaluate_task(random_checkpoint(), write_rows(tmp_path / "task.jsonl", [*ROWS, row]), progress=pytest.fail)


def examples(checkpoint, data, **options):
    found = []
    evaluate_task(checkpoint, data, on_example=found.append, **options)
    return found


def test_an_answer_is_a_number_or_a_letter():
    rows = [{"context": "a", "choices": ["b", "c"], "answer": x} for x in (1, "1", 1.0, "1.0", "B", np.int64(1))]
    rows += [{"context": "a", "choices": choices, "answer": x} for choices, x in [(["1", "2"], 1), (["A", "B"], "B")]]
    assert [example.answer for example in examples(random_checkpoint(), rows)] == [1] * 8


def test_a_model_that_adds_a_start_token_is_scored_with_exactly_one():
    plain, starting = random_checkpoint(), copy.copy(BYTES)
    starting.adds_start = True
    pairs = [("the", " cat"), ("<|endoftext|>the", " cat"), ("", "cat")]
    bare, typed, empty = (x.logprob for x in score(plain, pairs))
    assert abs(bare - typed) > 0.01
    started = score(Checkpoint(plain.model, starting), pairs)
    assert [x.logprob for x in started] == pytest.approx([typed, typed, empty], abs=1e-5)


def test_shots_are_solved_rows_that_are_not_scored(tmp_path):
    checkpoint = random_checkpoint()
    rows = [
        {"context": "a", "choices": ["b", "c"], "answer": 1},
        {"context": "d ", "continuation": "e"},
        {"context": "f", "choices": ["g", "h"], "answer": 0},
    ]
    file, other = write_rows(tmp_path / "task.jsonl", rows), write_rows(tmp_path / "other.jsonl", rows[2:])
    expected = [x.logprob for x in score(checkpoint, [("a c\n\nd e\n\nf", ending) for ending in (" g", " h")])]
    for data, source in (file, None), (file, file), (other, file), (rows[2:], file), (other, rows), (rows, None):
        (example,) = examples(checkpoint, data, shots=2, shots_from=source)
        assert example.logprobs == pytest.approx(expected, abs=1e-5)
    assert len(examples(checkpoint, rows, shots=1, shots_from=rows[:1])) == 2
    assert [x.source for x in examples(checkpoint, file, shots=1, limit=1)] == [f"{file}:2"]
    for options, message in [
        (dict(shots=3), "no rows besides its few-shot examples"),
        (dict(shots=2, shots_from=other), "only 1 rows for --shots 2"),
        (dict(shots_from=other), "needs --shots N"),
        (dict(shots=-1), "--shots must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            evaluate_task(checkpoint, file, **options)


@pytest.mark.parametrize("shots", [100, 200, 400, 600])
def test_shots_are_read_once_for_many_questions(shots):
    rng = np.random.default_rng(0)
    stem, questions = rng.integers(999, size=shots), rng.integers(999, size=(200, shots // 5))
    spans = [packing.Span(np.concatenate([stem, q, [letter, 7]]), 2) for q in questions for letter in range(4)]
    assert sum(row.length for row in packing.pack(spans)) < 2 * (questions.size + 4 * 200)


def test_several_files_get_a_result_each(tmp_path):
    checkpoint, four = random_checkpoint(), {"context": "a", "choices": list("bcde"), "answer": 3}
    files = [write_rows(tmp_path / "a.jsonl", ROWS[2:]), write_rows(tmp_path / "b.jsonl", [four] * 3)]
    result = evaluate_task(checkpoint, tmp_path)
    assert list(result.files) == list(map(str, files))
    assert list(result.files.values()) == [evaluate_task(checkpoint, file) for file in files]
    assert (result.examples, result.chance, *(x.chance for x in result.files.values())) == (5, 0.35, 0.5, 0.25)
    assert list(evaluate_task(checkpoint, files, limit=2).files) == [str(files[0])]


def test_the_command_shows_each_file_beside_chance_and_spares_the_shots(cli, tmp_path):
    save(random_checkpoint(), tmp_path / "model")
    a, b, solved = (write_rows(tmp_path / f"{name}.jsonl", ROWS[2:]) for name in ("a", "b", "solved"))
    command = "task", tmp_path / "model", "--data", a, b, "--shots", 1
    header, *rows = map(str.split, cli(*command).out.splitlines())
    assert header[:3] == ["Examples", "Accuracy", "Chance"]
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("a.jsonl", "1", "0.5000"),
        ("b.jsonl", "1", "0.5000"),
        ("Total", "2", "0.5000"),
    ]
    assert cli(*command, "--shots-from", solved, "--json").json["files"][str(b)]["examples"] == 1  # not the copy
    cli(*command, "--shots-from", solved, "--per-example", solved, status=2)
    assert read_rows(solved) == ROWS[2:]
