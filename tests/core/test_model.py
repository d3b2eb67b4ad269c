import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FUTURE, LLAMA, POSITIONS, forward, random_model
from hypothesis import given
from hypothesis import strategies as st
from jaxtyping import TypeCheckError

from minillm import GPT, FutureConfig, ModelConfig, UsageError
from minillm.core.kv_cache import add_slots
from minillm.core.layers import check_token_ids
from minillm.core.parameters import params_of
from minillm.core.positions import rope, sinusoids
from minillm.experiments.model_class import assemble

TOKENS = np.random.default_rng(0).integers(0, 257, (2, 32))


def test_sinusoids_match_the_formula():
    expected = [[f(p / 10000 ** (2 * i / 6)) for i in range(3) for f in (math.sin, math.cos)] for p in (0, 1, 50)]
    np.testing.assert_allclose(sinusoids(jnp.array([0, 1, 50]), 6), expected, atol=1e-5)


def test_rope_turns_adjacent_pairs():
    turned = np.array([1 + 2j, 3 + 4j]) * np.exp(1j * np.array([7, 0.07]))
    np.testing.assert_allclose(rope(jnp.array([[1.0, 2, 3, 4]]), jnp.array([7]))[0], turned.view(float), atol=1e-5)


@given(st.integers(0, 300), st.integers(0, 300), st.integers(1, 300))
def test_a_rope_score_depends_on_distance_alone(query_at, key_at, shift):
    both = jnp.array(np.random.default_rng(shift).standard_normal((2, 8)), jnp.float32)
    here, there = (float(rope(both, jnp.array([query_at, key_at]) + by).prod(0).sum()) for by in (0, shift))
    assert here == pytest.approx(there, abs=1e-3)


def test_a_rope_model_reads_a_text_alike_wherever_it_starts():
    read = jax.jit(lambda model, start: model.forward(jnp.array(TOKENS), start + jnp.arange(32)[None])[0].features)
    np.testing.assert_allclose(read(model := random_model(positions="rope"), 500), read(model, 0), atol=1e-3)


@pytest.mark.parametrize("positions", POSITIONS)
def test_logits_match_a_plain_numpy_gpt(positions):
    model = random_model(positions=positions, untied=positions == "rope")
    w = {name: np.asarray(x, np.float64) for name, x in params_of(model).items()}
    angle = lambda size: np.arange(32)[:, None] / 10000 ** (np.arange(0, size, 2) / size)  # noqa: E731

    def norm(x, name):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][TOKENS[0]]
    if positions != "rope":
        x = x + w["wpe.weight"] if positions == "learned" else 4 * x + (1j * np.exp(-1j * angle(16))).view(float)
    for h in "h.0", "h.1":
        heads = []
        for q, k, v in linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(32, 3, 2, 8).transpose(2, 1, 0, 3):
            if positions == "rope":
                q, k = ((y.copy().view(complex) * np.exp(1j * angle(8))).view(float) for y in (q, k))
            scores = np.tril(np.exp(q @ k.T / math.sqrt(8)))
            heads.append(scores / scores.sum(1)[:, None] @ v)
        x = x + linear(np.hstack(heads), f"{h}.attn.c_proj")
        y = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))), f"{h}.mlp.c_proj")
    expected = norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T
    np.testing.assert_allclose(forward(model, TOKENS)[0], expected, atol=1e-4)


@pytest.mark.parametrize("positions", POSITIONS)
def test_a_later_token_changes_no_earlier_prediction_in_any_head(positions):
    model = random_model(positions=positions, future=FUTURE)
    every_head = jax.jit(lambda tokens: jnp.stack(list(map(model.logits, model.inspect(tokens).future_features))))
    before = np.array(every_head(TOKENS))
    assert before.shape == (3, 2, 32, 257)
    for at in 1, 13, 31:
        changed = TOKENS.copy()
        changed[:, at] = (changed[:, at] + 1) % 257
        after = np.array(every_head(changed))
        np.testing.assert_array_equal(after[:, :, :at], before[:, :, :at])
        assert (np.abs(after - before)[:, :, at].max(-1) > 1e-3).all()


def test_long_sequences_attend_as_the_cache_does():
    model, tokens = random_model(context=600), jnp.array(np.random.default_rng(1).integers(0, 257, (1, 600)))
    cached = jax.jit(
        lambda: model.logits(model.forward(tokens, caches=add_slots(model.forward(tokens[:, :1])[1], 639))[0].features)
    )()
    np.testing.assert_allclose(forward(model, tokens), cached, atol=1e-4)


def test_initialisation_is_gpt2s_and_a_new_encoder_changes_nothing():
    config = ModelConfig(layers=2, width=64, positions="learned", future=FUTURE)
    weights = jax.jit(lambda: params_of(GPT(config, key=jax.random.key(0))))()
    for name, std in {"wte": 0.02, "wpe": 0.01, "h.0.mlp.c_fc": 0.02, "h.1.attn.c_proj": 0.01}.items():
        assert np.std(weights[f"{name}.weight"]) == pytest.approx(std, rel=0.05)
    assert not any(np.any(x) for name, x in weights.items() if name.endswith("bias"))
    trunk = assemble(replace(config, future=None), weights)
    np.testing.assert_array_equal(forward(assemble(config, weights), TOKENS), forward(trunk, TOKENS))


@pytest.mark.parametrize(("reads", "layers"), [("all", 12), ("last", 1)])
def test_inspect_returns_every_state(reads, layers):
    model = random_model(future=FutureConfig(layers=layers, input=reads, lookahead=2))
    seen = jax.jit(lambda: vars(model.inspect(TOKENS)))()
    assert [state.shape for state in seen["hidden_states"]] == [(2, 32, 16)] * 3
    assert len(seen["future_features"]) == 2
    np.testing.assert_allclose(seen["depth_weights"].sum(-1), 1, atol=1e-5)
    assert (np.ptp(seen["depth_weights"][..., 0]) > 0.01) == (reads == "all")
    trunk_features = model.ln_f(seen["hidden_states"][-1])
    np.testing.assert_allclose(seen["features"], trunk_features + seen["encoder_output"], atol=1e-5)


def test_dropout_follows_its_key():
    model = random_model(dropout=0.5)
    first, again, other = map(jax.jit(lambda seed: model(TOKENS, key=jax.random.key(seed))), (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)
    np.testing.assert_array_equal(forward(model, TOKENS), forward(random_model(), TOKENS))


def test_the_llama_block_matches_plain_numpy_and_has_a_smaller_cache():
    model = random_model(**LLAMA, layers=1, norm_epsilon=0.1)
    w = {name.removesuffix(".weight"): np.asarray(x, np.float64) for name, x in params_of(model).items()}
    turn = np.exp(1j * np.arange(32)[:, None] / 500 ** (np.arange(0, 4, 2) / 4))

    def norm(x, name):
        return x / np.sqrt(np.square(x).mean(1)[:, None] + 0.1) * w[name]

    x, heads = w["wte"][TOKENS[0]], []
    parts = np.split(norm(x, "h.0.ln_1") @ w["h.0.attn.c_attn"], 8, axis=1)
    for head in range(4):
        q, k = ((parts[i].copy().view(complex) * turn).view(float) for i in (head, 4 + head // 2))
        scores = np.tril(np.exp(q @ k.T / 2))
        heads.append(scores / scores.sum(1)[:, None] @ parts[6 + head // 2])
    x = x + np.hstack(heads) @ w["h.0.attn.c_proj"]
    gate, up = np.split(norm(x, "h.0.ln_2") @ w["h.0.mlp.c_fc"], 2, axis=1)
    x = x + gate / (1 + np.exp(-gate)) * up @ w["h.0.mlp.c_proj"]
    np.testing.assert_allclose(forward(model, TOKENS)[0], norm(x, "ln_f") @ w["wte"].T, atol=1e-4)
    assert jax.eval_shape(lambda: model.forward(jnp.array(TOKENS))[1][0].k).shape == (2, 2, 32, 4)


def test_ids_outside_the_vocabulary_are_refused():
    with pytest.raises(UsageError, match="0 to 256"):
        random_model()(np.array([[257]]))
    with pytest.raises(UsageError, match=r"as \[batch, time\]"):
        check_token_ids(np.array([1, 2]), 257)


def test_shape_annotations_are_checked():
    with pytest.raises(TypeCheckError):
        random_model()(TOKENS[0])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"heads": 3}, "--heads"),
        ({"width": 12}, "RoPE"),
        ({"layers": 0}, "--layers"),
        ({"dropout": 1.0}, "--dropout"),
        ({"kv_heads": 3}, "--kv-heads"),
        ({"rope_base": 5.0, "positions": "learned"}, "--rope-base"),
    ],
)
def test_impossible_models_are_refused(settings, named):
    with pytest.raises(UsageError, match=named):
        ModelConfig(**settings)


@pytest.mark.parametrize(
    ("arguments", "field", "count"),
    [
        ("--preset gpt2", "total", 124_439_808),
        ("--preset gpt2 --untied", "total", 163_037_184),
        ("--preset gpt2 --positions rope", "total", 123_653_376),
        ("--preset gpt2 --positions sinusoidal", "total", 123_653_376),
        ("--preset gpt2 --layers 6", "total", 81_912_576),
        ("--preset gpt2 --layers 6", "non_embedding", 42_528_768),
        ("--preset gpt2-medium", "total", 354_823_168),
        ("--preset gpt2-large", "total", 774_030_080),
        (
            "--block llama --layers 32 --width 4096 --heads 32 --mlp-width 11008 --vocab-size 32000 --untied",
            "total",
            6_738_415_616,
        ),
        ("--block llama --layers 30 --width 576 --heads 9 --kv-heads 3 --vocab-size 49152", "total", 134_515_008),
        ("--preset gpt2-xl", "total", 1_557_611_200),
        ("--layers 32 --width 4096 --heads 32 --vocab-size 50000", "estimate", 6_852_050_944),
        ("--preset gpt2 --future-layers 1 --future-input last", "future", 7_087_872 + 2 * 768 + 769 * 768),
    ],
)
def test_parameter_counts(cli, arguments, field, count):
    result = cli("params", *arguments.split(), "--json").json
    assert result[field] == count
    assert sum(result["groups"].values()) == result["total"]


def test_layer_norm_takes_its_epsilon():
    x, model = np.float32([[[3, -3] * 8]]), random_model(norm_epsilon=1.0)
    expected = x / np.sqrt(9 + 1) * model.ln_f.weight[...] + model.ln_f.bias[...]
    np.testing.assert_allclose(model.ln_f(jnp.array(x)), expected, atol=1e-6)
