"""Attention weights, the lens, interventions and their pictures."""

from dataclasses import replace
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import BYTES, FUTURE, LLAMA, forward, next_logprobs, random_checkpoint, random_model

from minillm import (
    GPT,
    Attention,
    Beam,
    Block,
    Greedy,
    UsageError,
    export,
    generate,
    intervene,
    load,
    perplexity,
    predict,
    save,
    score,
)
from minillm.core.kv_cache import KVCache
from minillm.core.parameters import params_of
from minillm.experiments.model_class import assemble
from minillm.fast.weight_layout import with_transposed_weights
from minillm.storage.loading import on_device
from minillm.system import hardware
from minillm.system.progress import quoted

TOKENS = np.random.default_rng(0).integers(256, size=(2, 11))  # no multiple of a head's size
inspect = jax.jit(lambda model: model.inspect(TOKENS))


def close(actual, expected, atol=1e-4):
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)


def edited(checkpoint, edits):
    """The same change, made in the weights."""
    weights = params_of(model := checkpoint.model)
    weights |= {name: edit(weights[name]) for name, edit in edits.items()}
    return replace(checkpoint, model=assemble(model.config, weights, type(model)))


def silence(heads):
    return heads.at[:, :, 1].set(0)


def silenced_by_rows(checkpoint):
    size = checkpoint.model.config.head_dim
    return edited(checkpoint, {"h.0.attn.c_proj.weight": lambda x: x.at[size : 2 * size].set(0)})


@pytest.mark.parametrize("settings", [dict(future=FUTURE), LLAMA | dict(rope_base=1e4)], ids=["gpt2", "gqa"])
def test_attention_weights_are_the_softmax_of_queries_and_keys(settings):
    model = random_model(positions="learned", **settings)
    config, seen = model.config, inspect(model)
    for block, x, weights in zip(model.h, seen.hidden_states[:-1], seen.attention, strict=True):
        qkv = np.array(jax.jit(lambda block, x: block.attn.c_attn(block.ln_1(x)))(block, x))
        qkv = qkv.reshape(*TOKENS.shape, -1, config.head_dim)
        q, k = qkv[:, :, : config.heads], qkv[:, :, config.heads :][:, :, : config.num_kv_heads]
        scores = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(config.heads // config.num_kv_heads, axis=2))
        expected = np.tril(np.exp(scores / np.sqrt(config.head_dim)))
        close(weights, expected / expected.sum(-1, keepdims=True), 1e-5)
    close(model.logits(seen.features), forward(model, TOKENS))
    assert not model.h[0].attn.config.plain and "attend" not in vars(model.h[0].attn)


class Window(Attention):
    def score_mod(self, scores, queries, keys):
        return jnp.where(queries - keys < 2, 0 * scores, -jnp.inf)


class Halved(Attention):
    def attend(self, q, k, v, mask, rng):
        return super().attend(q, k, v, mask, rng) / 2


class OnlyMLP(nnx.Module):
    def __init__(self, mlp):
        self.mlp = mlp

    def __call__(self, x, positions, cache, keys):
        return x + self.mlp(x) + self.mlp.c_proj.bias[...], KVCache(x, x)


class Own(GPT):
    def __init__(self, config, *, key):
        super().__init__(config, key=key)
        self.h[0].attn, self.h[1].attn = Window(config, nnx.Rngs(key)), Halved(config, nnx.Rngs(key))
        self.h[2] = OnlyMLP(Block(config, nnx.Rngs(key)).mlp)


def test_a_users_attention_shows_in_the_weights():
    window, halved, none = inspect(random_model(model_class=Own, layers=3)).attention
    close(window[1, 1, 1:], (np.eye(11) + np.eye(11, k=-1))[1:] / 2)
    close(halved.sum(-1), 0.5)
    assert none is None


def test_weights_that_would_not_fit_are_refused_with_a_way_on(monkeypatch):
    model = random_model()
    monkeypatch.setattr(hardware, "memory_per_device", lambda: 4 * (4 * 2 * 2 * 2 * 11**2) - 1)
    with pytest.raises(UsageError, match="quarter of the memory.*attention=False"):
        model.inspect(TOKENS)
    assert jax.eval_shape(lambda: model.inspect(TOKENS, attention=False).attention) is None
    assert len(jax.eval_shape(lambda: model.inspect(TOKENS[:, 1:]).attention)) == 2


def test_the_lens_on_a_layer_is_the_model_cut_off_there():
    model = random_model()
    cut = assemble(replace(model.config, layers=1), params_of(model))
    close(model.lens(inspect(model).hidden_states[1]), forward(cut, TOKENS))


def test_each_site_equals_a_change_of_the_weights():
    checkpoint, push = random_checkpoint(), np.linspace(-1, 1, 16)
    before = forward(checkpoint.model, TOKENS)
    for changes, edits in [
        ({"h.1.attn": lambda x: x + push}, {"h.1.attn.c_proj.bias": lambda x: x + push}),
        ({"h.0": lambda x: x + push}, {"h.0.mlp.c_proj.bias": lambda x: x + push}),
        ({"h.0.mlp": lambda x: 2 * x}, {f"h.0.mlp.c_proj.{name}": lambda x: 2 * x for name in ("weight", "bias")}),
        ({"h.0.mlp": lambda x: 3 * x}, {f"h.0.mlp.c_proj.{name}": lambda x: 3 * x for name in ("weight", "bias")}),
    ]:
        changed = intervene(checkpoint, changes).model
        close(forward(changed, TOKENS), forward(edited(checkpoint, edits).model, TOKENS))
    np.testing.assert_array_equal(forward(checkpoint.model, TOKENS), before)


def test_a_function_that_has_changed_since_is_compiled_anew():
    def scale(x):
        return factor * x

    logits = []
    for factor in 0, 1:  # noqa: B007
        logits.append(forward(intervene(random_checkpoint(), {"h.0.mlp": scale}).model, TOKENS))
    close(logits[1], forward(random_model(), TOKENS))
    assert not np.allclose(*logits)


def test_interventions_nest_in_order_and_reach_a_users_parts():
    checkpoint = random_checkpoint(model_class=Own, layers=3)
    first = intervene(checkpoint, {"h.0": lambda x: x + 1, "h.0.attn": lambda x: x, "h.2.mlp": lambda x: x})
    second = intervene(first, {"h.0": lambda x: 2 * x, "h.0.heads": silence})
    expected, seen = inspect(silenced_by_rows(checkpoint).model), inspect(second.model)
    close(seen.hidden_states[1], 2 * (expected.hidden_states[1] + 1))
    close(seen.attention[0], expected.attention[0])
    close(inspect(first.model).hidden_states[1], inspect(checkpoint.model).hidden_states[1] + 1)
    with pytest.raises(UsageError, match=r"no site 'h.2.attn'. It has h.0, h.0.attn, .* h.1.heads, h.2, h.2.mlp\.$"):
        intervene(first, {"h.2.attn": silence})


@pytest.mark.slow
def test_scoring_and_every_decoder_take_an_intervention(caplog):
    checkpoint = random_checkpoint(future=FUTURE)
    both = intervene(checkpoint, {"h.0.heads": silence}), silenced_by_rows(checkpoint)
    close(*([x.logprob for x in score(one, [("the", " cat"), ("the", " dog")])] for one in both))
    close(*(perplexity(one, "the cat").loss for one in both))
    close(*(predict(one, "the").entropy for one in both))
    for options in dict(strategy=Greedy(), speculative=True), dict(strategy=Beam(width=2)):
        ours, expected = (generate(one, "the", max_new_tokens=6, **options)[0] for one in both)
        assert ours.tokens == expected.tokens and ours.logprob == pytest.approx(expected.logprob, abs=1e-4)
    assert "different results" not in caplog.text  # the KV cache and packing were kept


def test_an_intervention_survives_bfloat16_and_transposed_matrices(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "cpu")
    checkpoint = on_device(random_checkpoint(width=256, layers=1, scale=0.05), "bfloat16")
    stored = with_transposed_weights(intervene(checkpoint, {"h.0.heads": silence, "h.0": lambda x: x}).model, 1)
    assert len(stored.matrices) == 4
    ours = jax.jit(lambda model: model.logits(model.forward(jnp.array(TOKENS[:1, :1]))[0].features))(stored)
    close(ours, forward(silenced_by_rows(checkpoint).model, TOKENS[:1, :1]), 2e-2)


def test_patching_one_position_holds_in_scoring_and_decoding(caplog):
    patched = intervene(random_checkpoint(), {"h.0": lambda x: x.at[:, 3].set(jnp.arange(16))})
    tokens, logprob = list(b"th"), 0
    for _ in range(5):
        logprobs = next_logprobs(patched.model, tokens)
        tokens, logprob = [*tokens, logprobs.argmax()], logprob + logprobs.max()
    [completion] = generate(patched, "th", strategy=Greedy(), max_new_tokens=5)
    assert completion.tokens == tokens[2:] and completion.logprob == pytest.approx(logprob, abs=1e-4)
    expected = [next_logprobs(patched.model, list(text))[ord("s")] for text in (b"tree", b"lake")]
    close([x.logprob for x in score(patched, [("tree", "s"), ("lake", "s")])], expected)
    assert "with a KV cache" in caplog.text and "sequence packing" in caplog.text


def test_mistakes_with_an_intervention_are_refused(tmp_path):
    checkpoint = random_checkpoint()
    for function, message in (
        (lambda x: x[..., :1], r"keep the shape \(.*16\), but returned \(.*1\)"),
        (print, "NoneType"),
    ):
        with pytest.raises(UsageError, match=f"h.1.mlp .*{message}"):
            score(intervene(checkpoint, {"h.1.mlp": function}), [("a", "b")])
    for changes, message in ({"h.0": 0}, "needs a function"), (silence, "each site to a function"):
        with pytest.raises(UsageError, match=message):
            intervene(checkpoint, changes)
    for write, name in (save, "a"), (export, "a"), (export, "a.gguf"):
        with pytest.raises(UsageError, match="Interventions cannot be saved"):
            write(intervene(checkpoint, {"h.0.heads": silence}), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_the_pictures_keep_tokens_as_text_and_state_their_limits(cli, tmp_path):
    def texts(*arguments):
        cli("plot", *arguments, tmp_path / "model", "--prompt", "$<a$", "--out", tmp_path / "a.svg")
        return [text.text for text in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")]

    save(checkpoint := random_checkpoint(), tmp_path / "model")
    assert {"head 1.0", "head 1.1", "'$'", "'<'"} <= set(texts("attention", "--layer", 1))
    likeliest = [next_logprobs(checkpoint.model, list(b"$<a$"[:n])).argmax() for n in range(1, 5)]
    cells = texts("lens")
    last_layer = cells.index("Logit lens: the most likely next token at each position and layer") - 4
    assert cells[last_layer:][:4] == [quoted(BYTES.piece(token)) for token in likeliest]
    for arguments, message in [
        (["lens", "--prompt", "a" * 65], "at most 32 tokens"),
        (["attention", "--prompt", "a", "--layer", 2], "--layer must be a whole number from 0 to 1"),
    ]:
        assert message in cli("plot", *arguments, tmp_path / "model", "--out", tmp_path / "b.png", status=2).err


@pytest.mark.compare
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_weights_the_lens_and_a_silenced_head_equal_transformers(name):
    import torch
    import transformers

    def agree(logits, expected):  # they run to hundreds, where float32's steps are 3e-5
        close(jax.nn.softmax(logits), expected.softmax(-1))
        close(logits, expected, 1e-3)

    ours = load(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="eager")
    theirs.requires_grad_(False)
    tokens = np.array([ours.tokenizer.encode("When Mary and John went to the shop, John gave a drink to")])
    expected = theirs(torch.tensor(tokens), output_attentions=True, output_hidden_states=True)
    seen, trunk, size = ours.model.inspect(tokens), theirs.base_model, ours.model.config.head_dim
    norm, projection = (
        (trunk.ln_f, trunk.h[9].attn.c_proj) if "gpt2" in name else (trunk.norm, trunk.layers[9].self_attn.o_proj)
    )
    close(np.array(seen.attention), torch.stack(expected.attentions))
    lenses = [*(theirs.lm_head(norm(state)) for state in expected.hidden_states[:-1]), expected.logits]
    agree(ours.model.lens(jnp.stack(seen.hidden_states)), torch.stack(lenses))
    projection.register_forward_pre_hook(lambda _, x: x[0].index_fill(-1, torch.arange(6 * size, 7 * size), 0))
    silenced = theirs(torch.tensor(tokens)).logits
    agree(intervene(ours, {"h.9.heads": lambda x: x.at[:, :, 6].set(0)}).model(tokens), silenced)
    assert (silenced - expected.logits).abs().max() > 0.1


def test_a_head_past_the_last_is_refused():
    with pytest.raises(UsageError, match="past the last head, which is 1"):
        intervene(random_checkpoint(), {"h.0.heads": lambda x: x.at[:, :, 2].set(0)})
    assert intervene(random_checkpoint(), {"h.0.heads": lambda x: x.at[:, 99, 1].set(0)})


@pytest.mark.parametrize("token", [-100, -1, 257, 99_999])
def test_under_jit_an_id_outside_the_vocabulary_gives_nan(token):
    assert np.isnan(forward(random_model(), np.array([[1, token]]))[0, 1]).all()
