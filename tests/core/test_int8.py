import jax
import numpy as np
import pytest
from flax import nnx
from helpers import BYTES, LLAMA, PROSE, forward, random_checkpoint, random_model
from hypothesis import given
from hypothesis import strategies as st

from minillm import (
    GPT,
    MLP,
    Beam,
    Checkpoint,
    FutureConfig,
    Greedy,
    UsageError,
    count_parameters,
    export,
    generate,
    load,
    perplexity,
    save,
)
from minillm.fast.int8 import Int8Matrix
from minillm.storage.loading import on_device


@given(st.integers(0, 99), st.booleans())
def test_a_product_is_close_whatever_the_scales_of_rows_and_columns(seed, is_table):
    random = np.random.default_rng(seed)
    matrix = np.float32(
        random.standard_normal((24, 16)) * 10.0 ** random.uniform(-2, 2, 16 if is_table else (24, 1)) + 50 * is_table
    )
    matrix[3], x = matrix[3] * is_table, np.float32(random.standard_normal((3, 16)) * [[0], [1e-3], [1e3]])
    rounded = Int8Matrix.of(matrix, True).T if is_table else Int8Matrix.of(matrix.T, False)
    error = jax.jit(random_model(dtype="int8").kernels.matmul)(x, rounded) - x @ matrix.T
    assert (np.linalg.norm(error, axis=1) <= 0.02 * np.linalg.norm(x @ matrix.T, axis=1)).all()


@pytest.mark.parametrize("shape", [dict(positions="learned"), LLAMA | dict(untied=True)], ids=["gpt2", "llama"])
def test_it_scores_as_float32_does_and_cannot_be_written(cli, prose, tmp_path, shape):
    save(exact := random_checkpoint(layers=1, **shape), tmp_path / "a")
    rounded, tokens = load(tmp_path / "a", dtype="int8"), np.arange(32)[None]
    assert 1e-4 < np.abs(forward(rounded.model, tokens) - forward(exact.model, tokens)).max() < 0.2
    loss = cli("eval", tmp_path / "a", "--data", prose, "--dtype", "int8", "--json").json["loss"]
    assert loss == pytest.approx(perplexity(exact, PROSE).loss, abs=0.01)
    assert count_parameters(rounded) == count_parameters(exact)
    for write in save, export:
        with pytest.raises(UsageError, match="rounded"):
            write(rounded, tmp_path / "b")


def test_batches_beams_and_drafts_decode_what_it_computes():
    drafter = FutureConfig(layers=0, lookahead=3, drafts_only=True)
    model = on_device(random_checkpoint(layers=1, future=drafter), "int8")
    options = dict(strategy=Greedy(), max_new_tokens=8)
    alone = generate(model, "the", **options)[0].tokens
    assert alone == generate(model, ["a long one", "the"], speculative=True, **options)[1].tokens
    [beam] = generate(model, "the", strategy=Beam(width=2), max_new_tokens=8)
    logprobs = jax.nn.log_softmax(forward(model.model, np.array([[*b"the", *beam.tokens]])))[0]
    assert beam.logprob == pytest.approx(float(logprobs[np.arange(2, 10), np.array(beam.tokens)].sum()), abs=1e-2)


def test_a_model_that_reads_a_weight_itself_is_refused():
    class Tied(MLP):
        def __call__(self, x):
            return self.c_fc(x) @ self.c_fc.weight[...].T

    class Model(GPT):
        def __init__(self, config, *, key):
            super().__init__(config, key=key)
            self.h[0].mlp = Tied(config, nnx.Rngs(key))

    with pytest.raises(UsageError, match="cannot use --dtype int8"):
        on_device(Checkpoint(random_model(model_class=Model, layers=1), BYTES), "int8")
