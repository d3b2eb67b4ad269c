"""Prompts and completions."""

import numpy as np
import pytest
from helpers import BYTES, SMALL, flags, next_logprobs, random_checkpoint, read_rows, stored_arrays, write_rows

from minillm import Corpus, Greedy, generate, load, perplexity, save
from minillm.data.example_batches import ExampleBatches
from minillm.data.store import TokenStore
from minillm.system.progress import quiet
from minillm.tokenization.tokenizer import Tokenizer


def corpus_of(folder, pairs):
    return Corpus.from_files(write_rows(folder / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs]))


def sequences(batches):
    """Each row's text, parted where its weights begin and end."""
    places, weights = batches.at(0)
    for tokens, counted in zip(batches.store.at(places), weights, strict=True):
        first, last = np.flatnonzero(counted)[[0, -1]] + 1
        assert counted.sum() == last - first + 1
        yield tokens[:first].tolist(), tokens[first : last + 1].tolist()


def test_a_pair_has_the_tokens_that_generate_would_give_it_and_little_padding(tmp_path):
    tokenizer = Tokenizer.from_merged([b"ab"])
    store = TokenStore.cached(corpus_of(tmp_path, [("ca", "bab"), ("", "c")]), tokenizer, quiet)
    batches = ExampleBatches(store, context=1024, size=2, seed=0)
    assert sorted(sequences(batches)) == [([99, 97], [98, 256, 257]), ([257], [99, 257])]
    assert batches.at(0)[1].shape == (2, 4)


def test_a_long_pair_loses_its_prompts_beginning_and_then_its_completions_end(tmp_path):
    corpus = corpus_of(tmp_path, [("abcdef", "12"), ("xyz", "1234567"), ("a", "123")])
    store = TokenStore.cached(corpus, BYTES, quiet)
    batches = ExampleBatches(store, context=4, size=3, seed=0)
    assert sorted(sequences(batches)) == [([*b"a"], [*b"123", 256]), ([*b"ef"], [*b"12", 256]), ([*b"z"], [*b"1234"])]


def test_eval_counts_only_completions_and_their_ends(tmp_path):
    checkpoint, pairs = random_checkpoint(), [("the cat", " sat"), ("x" * 47, "y")]
    result = perplexity(checkpoint, corpus_of(tmp_path, pairs))
    first, second = [*b"the cat sat", 256], [*b"x" * 47, *b"y", 256][16:]
    logprobs = [
        next_logprobs(checkpoint.model, ids[:n])[ids[n]] for ids, k in ((first, 5), (second, 2)) for n in range(-k, 0)
    ]
    assert (result.tokens, result.bytes, result.loss) == (7, 5, pytest.approx(-np.mean(logprobs), abs=1e-5))


@pytest.mark.slow
def test_a_model_learns_to_answer_and_stop_and_resumes_exactly(cli, tmp_path):
    answers = {"cat?": " meow", "dog?": " woof woof", "a cow?": " moo"}
    data = write_rows(tmp_path / "a.jsonl", [{"question": q, "answer": a} for q, a in answers.items()] * 10)
    settings = SMALL | dict(
        data=data, val_data=data, prompt_field="question", text_field="answer", steps=150, dropout=0.0, accumulate=2
    )
    assert "exceed the context" not in cli("train", *flags(**settings, out=tmp_path / "a")).err
    for more in dict(pause_at=33), {}:
        cli("train", *flags(**settings, **more, out=tmp_path / "b"))
    assert stored_arrays(tmp_path / "a", 150) == stored_arrays(tmp_path / "b", 150)
    results = generate(load(tmp_path / "a"), list(answers), strategy=Greedy())
    assert [(result.text, result.finish) for result in results] == [(answer, "end") for answer in answers.values()]


def test_training_learns_no_prompt(cli, tmp_path):
    model, data = (
        random_checkpoint(layers=1),
        write_rows(tmp_path / "a.jsonl", [{"prompt": "the cat", "completion": " sat"}] * 9),
    )
    save(model, tmp_path / "base")
    cli("train", *flags(data=data, val_data=data, init=tmp_path / "base", steps=1, out=tmp_path / "run"))
    ids, [row] = [*b"the cat sat", 256], read_rows(tmp_path / "run/metrics.jsonl")
    assert row["loss"] == pytest.approx(
        -np.mean([next_logprobs(model.model, ids[:n])[ids[n]] for n in range(7, 12)]), 1e-5
    )


@pytest.mark.parametrize("after", ["", "\n"])
def test_a_completion_that_ends_in_the_end_token_gets_no_second_one(tmp_path, after):
    store = TokenStore.cached(corpus_of(tmp_path, [("a", "b<|endoftext|>" + after), ("c", "")]), BYTES, quiet)
    assert sorted(sequences(ExampleBatches(store, context=32, size=2, seed=0))) == [([97], [98, 256]), ([99], [256])]
