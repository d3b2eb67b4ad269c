import json
from dataclasses import replace

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from helpers import FUTURE, LLAMA, PROSE, edit_json, forward, random_checkpoint

from minillm import Checkpoint, Greedy, UsageError, export, generate, load, save
from minillm.core.parameters import params_of
from minillm.experiments.model_class import assemble
from minillm.storage import runs
from minillm.tokenization.tokenizer import train_bpe

TOKENS = np.arange(32)[None]


def test_a_saved_checkpoint_survives_moving_and_is_never_overwritten(tmp_path):
    model = random_checkpoint(future=FUTURE, untied=True, vocab_size=270).model
    column_major = {name: np.asfortranarray(x) for name, x in params_of(model).items()}
    original = Checkpoint(assemble(model.config, column_major), train_bpe([PROSE], 270), 5)
    save(original, tmp_path / "a")
    loaded = load((tmp_path / "a").rename(tmp_path / "b c"))
    assert (loaded.model.config, loaded.tokenizer.pieces, loaded.step) == (model.config, original.tokenizer.pieces, 5)
    np.testing.assert_array_equal(forward(loaded.model, TOKENS), forward(model, TOKENS))
    assert len({path.stat().st_mode for path in (tmp_path / "b c").iterdir()}) == 1
    with pytest.raises(UsageError, match="already exists"):
        save(original, tmp_path / "b c")


def test_a_loaded_model_has_a_new_ones_shapes_and_decodes_what_it_is_updated_to(tmp_path):
    first, second = (random_checkpoint(seed=seed, width=256, layers=1, scale=0.05) for seed in (0, 1))
    save(first, tmp_path / "a")
    loaded, options = load(tmp_path / "a"), dict(strategy=Greedy(), max_new_tokens=6)
    assert jax.tree.map(np.shape, nnx.state(loaded.model)) == jax.tree.map(np.shape, nnx.state(first.model))
    before = generate(loaded, "a b", **options)
    nnx.update(loaded.model, nnx.state(second.model))
    assert generate(loaded, "a b", **options) == generate(second, "a b", **options) != before


def test_damage_and_later_formats_are_refused(tmp_path, monkeypatch):
    save(random_checkpoint(), tmp_path / "a")
    weights = tmp_path / "a" / runs.WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UsageError, match="weights.safetensors is damaged"):
        load(tmp_path / "a")
    save(random_checkpoint(), tmp_path / "b")
    with pytest.raises(UsageError, match="rounded"):
        save(load(tmp_path / "b", dtype="bfloat16"), tmp_path / "c")
    monkeypatch.setattr(runs, "FORMAT", 0)
    with pytest.raises(UsageError, match="newer minillm"):
        load(tmp_path / "a")


SHAPES = [
    dict(positions="learned", mlp_width=24),
    dict(positions="sinusoidal"),
    dict(positions="sinusoidal", untied=True, kv_heads=1),
    dict(positions="rope", untied=True, kv_heads=1, rope_base=50.0),
    LLAMA,
    LLAMA | dict(rope_scaling=(8.0, 1.0, 4.0, 16)),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_an_export_loads_back_with_the_same_logits(tmp_path, shape):
    original = replace(random_checkpoint(**shape, layers=1, vocab_size=280), tokenizer=train_bpe([PROSE], 280))
    export(original, tmp_path)
    loaded = load(tmp_path)
    assert loaded.tokenizer.pieces == original.tokenizer.pieces
    np.testing.assert_allclose(forward(loaded.model, TOKENS), forward(original.model, TOKENS), atol=1e-4)


@pytest.mark.parametrize("out", ["out", "out.gguf"])
@pytest.mark.parametrize(
    ("settings", "named"),
    [(dict(block="llama", positions="learned"), "--positions learned"), (dict(future=FUTURE), "future")],
)
def test_what_no_format_can_hold_is_refused(tmp_path, settings, named, out):
    with pytest.raises(UsageError, match=named):
        export(random_checkpoint(**settings), tmp_path / out)
    assert not list(tmp_path.iterdir())


def test_a_gguf_file_holds_the_weights_whole_or_in_eight_bits(cli, tmp_path):
    save(checkpoint := random_checkpoint(block="llama", width=32, layers=1), tmp_path / "a")
    expected = np.array(params_of(checkpoint.model)["h.0.mlp.c_fc.weight"])[:, 96:].T
    for name, more, errors in ("f.gguf", [], (0, 0)), ("q.GGUF", ["--quantize", "q8_0"], (1e-4, 0.01)):
        cli("export", tmp_path / "a", "--out", tmp_path / name, *more)
        [up] = [x for x in gguf.GGUFReader(tmp_path / name).tensors if x.name == "blk.0.ffn_up.weight"]
        assert errors[0] <= np.abs(gguf.dequantize(up.data, up.tensor_type) - expected).max() <= errors[1]
    assert "already exists" in cli("export", tmp_path / "a", "--out", tmp_path / "f.gguf", status=2).err
    assert ".gguf" in cli("export", tmp_path / "a", "--out", tmp_path / "b", "--quantize", "q8_0", status=2).err


@pytest.fixture
def exported(tmp_path):
    export(random_checkpoint(positions="learned"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_shards_with_masks_open(exported, dtype):
    weights = {name: np.asarray(x).astype(dtype) for name, x in params_of(load(exported).model).items()}
    (exported / "model.safetensors").unlink()
    shards = {"a.safetensors": dict(list(weights.items())[:9]), "b.safetensors": dict(list(weights.items())[9:])}
    shards["a.safetensors"]["h.0.attn.bias"] = np.ones((1, 1, 32, 32), bool)
    for name, shard in shards.items():
        safetensors.numpy.save_file(shard, exported / name)
    index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (exported / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, array in params_of(load(exported).model).items():
        np.testing.assert_array_equal(array, weights[name].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' model"),
        ({"activation_function": "relu"}, "activation_function"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"n_inner": 7}, "weight h.0.mlp"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "scaled RoPE"),
        ({"head_dim": 5}, "head_dim"),
        ({"is_causal": False}, "is_causal"),
        ({"num_hidden_layers": 1}, "weight h.1"),
        ({"n_layer": 1}, "weight h.1"),
        ({"tie_word_embeddings": False}, "lm_head.weight is absent"),
    ],
)
def test_other_architectures_and_options_are_refused(exported, change, message):
    edit_json(exported / "config.json", **change)
    with pytest.raises(UsageError, match=message):
        load(exported)


def test_pickles_missing_folders_and_an_unreachable_hub_are_explained(exported, monkeypatch):
    (exported / "model.safetensors").rename(exported / "pytorch_model.bin")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for source, message in (exported, "Pickled"), (exported / "x", "does not exist"), ("nobody/nothing", "connection"):
        with pytest.raises(UsageError, match=message):
            load(source)


def test_a_tied_table_may_be_stored_as_the_output_and_float8_is_refused(exported):
    file, table = exported / "model.safetensors", np.array(load(exported).model.output_matrix)
    weights = safetensors.numpy.load_file(file)
    weights["lm_head.weight"] = weights.pop("transformer.wte.weight")
    safetensors.numpy.save_file(weights, file)
    np.testing.assert_array_equal(load(exported).model.output_matrix, table)
    safetensors.numpy.save_file({name: x.astype(jnp.float8_e4m3fn) for name, x in weights.items()}, file)
    with pytest.raises(UsageError, match="float8"):
        load(exported)


def test_params_and_tokenize_read_no_weights(cli, exported, tmp_path_factory):
    save(load(exported), native := tmp_path_factory.mktemp("native"))
    for folder, name in (exported, "model.safetensors"), (native, runs.WEIGHTS):
        (folder / name).write_bytes(b"")
        assert cli("params", folder, "--json").json["total"] == 11_216
        assert cli("tokenize", "a", "--tokenizer", folder, "--json").json["tokens"] == [97]


def test_gpt2s_alias_for_its_heads_wins_as_in_transformers(exported):
    edit_json(exported / "config.json", num_attention_heads=4)
    assert load(exported).model.config.heads == 4


def test_a_downloaded_snapshot_opens_offline_at_any_of_its_revisions(tmp_path, monkeypatch):
    repo = tmp_path / "models--someone--model"
    (repo / "refs").mkdir(parents=True)
    for revision, commit, layers in ("main", "a" * 40, 2), ("v1", "b" * 40, 1):
        export(random_checkpoint(positions="learned", layers=layers), repo / "snapshots" / commit)
        (repo / "refs" / revision).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert [load(f"someone/model{at}").model.config.layers for at in ("", "@v1", "@" + "b" * 40)] == [2, 1, 1]
