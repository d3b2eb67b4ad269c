import json
import math

import jax
import numpy as np
import pytest
from helpers import BYTES, FUTURE, next_logprobs, random_checkpoint, random_model
from hypothesis import given
from hypothesis import strategies as st

from minillm import Checkpoint, RunError, UsageError, perplexity


def naive_logprobs(model, text, window, stride, start_token):
    """Each target on its own, with the context that the first window to reach it gives."""
    ids = [256] * start_token + list(text.encode())
    for target in range(1, len(ids)):
        begin = stride * max(0, math.ceil((target - window) / stride))
        yield next_logprobs(model, ids[begin:target], length=128)[ids[target]]


@given(
    texts=st.lists(st.text("abé \n", max_size=90), min_size=1, max_size=3).filter(lambda texts: len(texts[0]) > 1),
    protocol=st.sampled_from([1, 7, 32, 100]).flatmap(
        lambda n: st.tuples(st.just(n), st.integers(1, n), st.booleans())
    ),
)
def test_windows_equal_a_token_by_token_scorer(texts, protocol):
    checkpoint, scores, (window, stride, start) = random_checkpoint(future=FUTURE), [], protocol
    options = dict(window=window, stride=stride, start_token=start, batch_size=4)
    result = perplexity(checkpoint, texts, on_token=scores.append, **options)
    expected = [value for text in texts for value in naive_logprobs(checkpoint.model, text, *protocol)]
    np.testing.assert_allclose([score.logprob for score in scores], expected, atol=1e-4)
    places = [(d, p, byte) for d, text in enumerate(texts) for p, byte in enumerate(text.encode()) if p or start]
    assert [(score.document, score.position, score.token) for score in scores] == places
    assert (result.tokens, result.loss) == (len(expected), pytest.approx(-np.mean(expected), abs=1e-5))


def test_a_uniform_model_scores_its_vocabulary_size():
    uniform = Checkpoint(jax.tree.map(np.zeros_like, random_model()), BYTES)
    result = perplexity(uniform, "déjà vu")
    assert (result.tokens, result.bytes, result.words, result.window, result.stride) == (9, 9, 2, 32, 16)
    assert result.perplexity == pytest.approx(257)
    assert result.bits_per_byte == pytest.approx(math.log2(257))
    assert result.word_perplexity == pytest.approx(257**4.5, rel=1e-4)
    assert perplexity(uniform, "x" * 500).word_perplexity is perplexity(uniform, " ").word_perplexity is None


def test_impossible_protocols_and_broken_models_are_refused():
    for options, message in [
        ({"window": 8, "stride": 9}, "--stride"),
        ({"window": 64}, "learned positions"),
        ({"batch_size": 0}, "--batch-size"),
        ({"start_token": False}, "nothing to score"),
    ]:
        with pytest.raises(UsageError, match=message):
            perplexity(random_checkpoint(positions="learned"), "a", **options)
    with pytest.raises(RunError, match="not finite"):
        perplexity(random_checkpoint(scale=math.nan), "text")


def test_eval_prints_its_protocol_and_per_token_rows_sum_to_the_total(cli, trained, prose, tmp_path):
    shown = cli("eval", trained, "--data", prose, "--window", 64)
    assert "window 64, stride 32, with start token" in shown.out
    assert "Warning: --window 64 exceeds" in shown.err
    result = cli("eval", trained, "--data", prose, "--per-token", tmp_path / "rows.jsonl", "--json").json
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert set(rows[0]) == {"document", "position", "token", "piece", "logprob"}
    assert -sum(row["logprob"] for row in rows) == pytest.approx(result["loss"] * result["tokens"])
    assert "overwrite the data" in cli("eval", trained, "--data", prose, "--per-token", prose, status=2).err
