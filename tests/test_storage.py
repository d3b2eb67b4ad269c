import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import FUTURE, PROSE, forward, random_checkpoint

from minillm import Checkpoint, Greedy, UsageError, export, generate, load, perplexity, save
from minillm.model.weights import assemble, weights_of
from minillm.storage import native
from minillm.text.bpe import train_bpe

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
TOKENS = np.arange(32)[None]


def test_a_format_1_run_opens_and_resumes(cli, tmp_path):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    checkpoint = load(FIXTURE / "run")
    assert perplexity(checkpoint, expected["text"]).loss == pytest.approx(expected["loss"], abs=1e-4)
    assert generate(checkpoint, "the", strategy=Greedy(), max_new_tokens=8)[0].tokens == expected["tokens"]
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    result = cli("train", "--data", FIXTURE / "text.txt", "--out", run, *expected["flags"], "--json").json
    assert result["resumed_from"] == checkpoint.step
    assert result["validation"]["loss"] == pytest.approx(expected["final_loss"], abs=1e-2)


def test_a_saved_checkpoint_survives_moving_and_is_never_overwritten(tmp_path):
    model = random_checkpoint(future=FUTURE, untied=True, vocab_size=270).model
    column_major = {name: np.asfortranarray(x) for name, x in weights_of(model).items()}
    original = Checkpoint(assemble(model.config, column_major), train_bpe([PROSE], 270), 5)
    save(original, tmp_path / "a")
    loaded = load((tmp_path / "a").rename(tmp_path / "b c"))
    assert (loaded.model.config, loaded.tokenizer.pieces, loaded.step) == (model.config, original.tokenizer.pieces, 5)
    np.testing.assert_array_equal(forward(loaded.model, TOKENS), forward(model, TOKENS))
    assert len({path.stat().st_mode for path in (tmp_path / "b c").iterdir()}) == 1
    with pytest.raises(UsageError, match="already exists"):
        save(original, tmp_path / "b c")


def test_a_wide_model_whose_matrices_load_turned_computes_and_saves_the_same(tmp_path):
    original = random_checkpoint(width=256, layers=1, future=FUTURE, scale=0.05)
    save(original, tmp_path / "a")
    loaded = load(tmp_path / "a")
    assert loaded.model.h[0].mlp.c_fc.turned == (jax.default_backend() == "cpu")
    for tokens in TOKENS, TOKENS.repeat(3, axis=0):  # few rows and many take different paths
        np.testing.assert_allclose(forward(loaded.model, tokens), forward(original.model, tokens), atol=1e-4)
    save(loaded, tmp_path / "b")
    assert (tmp_path / "b" / native.WEIGHTS).read_bytes() == (tmp_path / "a" / native.WEIGHTS).read_bytes()


def test_damage_and_later_formats_are_refused(tmp_path, monkeypatch):
    save(random_checkpoint(), tmp_path / "a")
    weights = tmp_path / "a" / native.WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UsageError, match="weights.safetensors is damaged"):
        load(tmp_path / "a")
    save(random_checkpoint(), tmp_path / "b")
    with pytest.raises(UsageError, match="rounded"):
        save(load(tmp_path / "b", dtype="bfloat16"), tmp_path / "c")
    monkeypatch.setattr(native, "FORMAT", 0)
    with pytest.raises(UsageError, match="later minillm"):
        load(tmp_path / "a")


@pytest.mark.parametrize("untied", [False, True])
@pytest.mark.parametrize("positions", ["learned", "sinusoidal"])
def test_an_export_loads_back_with_the_same_logits(tmp_path, positions, untied):
    original = replace(
        random_checkpoint(positions=positions, untied=untied, vocab_size=280), tokenizer=train_bpe([PROSE], 280)
    )
    export(original, tmp_path)
    loaded = load(tmp_path)
    assert loaded.tokenizer.pieces == original.tokenizer.pieces
    np.testing.assert_allclose(forward(loaded.model, TOKENS), forward(original.model, TOKENS), atol=1e-4)


@pytest.mark.parametrize(("settings", "named"), [({}, "RoPE"), (dict(positions="learned", future=FUTURE), "future")])
def test_what_gpt2s_format_cannot_hold_is_refused(tmp_path, settings, named):
    with pytest.raises(UsageError, match=named):
        export(random_checkpoint(**settings), tmp_path / "out")


@pytest.fixture
def exported(tmp_path):
    export(random_checkpoint(positions="learned"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_shards_with_masks_open(exported, dtype):
    weights = {name: np.asarray(x).astype(dtype) for name, x in weights_of(load(exported).model).items()}
    (exported / "model.safetensors").unlink()
    shards = {"a.safetensors": dict(list(weights.items())[:9]), "b.safetensors": dict(list(weights.items())[9:])}
    shards["a.safetensors"]["h.0.attn.bias"] = np.ones((1, 1, 32, 32), bool)
    for name, shard in shards.items():
        safetensors.numpy.save_file(shard, exported / name)
    index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (exported / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, array in weights_of(load(exported).model).items():
        np.testing.assert_array_equal(array, weights[name].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "'llama' model"),
        ({"activation_function": "relu"}, "activation_function"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"n_inner": 7}, "n_inner"),
        ({"n_layer": 1}, "weight h.1"),
        ({"tie_word_embeddings": False}, "lm_head.weight is absent"),
    ],
)
def test_other_architectures_and_options_are_refused(exported, change, message):
    file = exported / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UsageError, match=message):
        load(exported)


def test_pickles_missing_folders_and_an_unreachable_hub_are_explained(exported, monkeypatch):
    (exported / "model.safetensors").rename(exported / "pytorch_model.bin")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for source, message in (exported, "Pickled"), (exported / "x", "does not exist"), ("nobody/nothing", "connection"):
        with pytest.raises(UsageError, match=message):
            load(source)
