import math

import numpy as np
import pytest
from helpers import next_logprobs, random_checkpoint, random_model, read_rows, write_rows
from hypothesis import example, given
from hypothesis import strategies as st

from minillm import Checkpoint, UsageError, compare, evaluate_task, load, save, score
from minillm.text.tokenizer import Tokenizer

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
        score(checkpoint, [("a", "b")])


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
    assert result == pytest.approx(expected | dict(perplexity=math.exp(-np.mean(logprobs))), rel=1e-4)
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
        ({"context": "a", "continuation": "b" * 40}, "context is 32"),
        ({"context": "a", "choices": "bc", "answer": 0}, "must list"),
        ({"context": "a", "choices": ["b", 3], "answer": 0}, "not a string"),
        ({"context": "a", "choices": ["b", "c"], "answer": 2}, "from 0 to 1"),
        ({"context": "a", "choices": ["b", "c"], "answer": True}, "from 0 to 1"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_before_any_scoring(tmp_path, row, message):
    with pytest.raises(UsageError, match=f"task.jsonl, line 5: .*{message}"):
        evaluate_task(random_checkpoint(), write_rows(tmp_path / "task.jsonl", [*ROWS, row]), progress=pytest.fail)
