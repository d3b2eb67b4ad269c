"""Where other programs keep our weights. One table for each architecture serves both reading and writing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from minillm.checkpoint import Checkpoint, require_unrounded
from minillm.core.parameters import Params, params_of, roles_of
from minillm.core.positions import sinusoids
from minillm.errors import require
from minillm.experiments.model_class import abstract_model, require_rebuildable, without_heads
from minillm.experiments.model_outputs import matches_outputs
from minillm.model import GPT, ModelConfig


class Part(NamedTuple):
    """One of their arrays is these columns of one of ours, perhaps transposed."""

    ours: str
    columns: np.ndarray | slice
    transposed: bool


# Our module's name, then theirs. Where they keep several arrays, they list them in our order.
NAMES = {
    "gpt2": "wte wte, wpe wpe, ln_f ln_f, lm_head lm_head, h h, ln_1 ln_1, ln_2 ln_2, attn.c_attn attn.c_attn, "
    "attn.c_proj attn.c_proj, mlp.c_fc mlp.c_fc, mlp.c_proj mlp.c_proj",
    "gpt_neox": "wte embed_in, ln_f final_layer_norm, lm_head embed_out, h layers, ln_1 input_layernorm, "
    "ln_2 post_attention_layernorm, attn.c_attn attention.query_key_value, attn.c_proj attention.dense, "
    "mlp.c_fc mlp.dense_h_to_4h, mlp.c_proj mlp.dense_4h_to_h",
    "llama": "wte embed_tokens, ln_f norm, lm_head lm_head, h layers, ln_1 input_layernorm, "
    "ln_2 post_attention_layernorm, attn.c_attn self_attn.q_proj self_attn.k_proj self_attn.v_proj, "
    "attn.c_proj self_attn.o_proj, mlp.c_fc mlp.gate_proj mlp.up_proj, mlp.c_proj mlp.down_proj",
    "gguf": "wte token_embd, wpe position_embd, ln_f output_norm, lm_head output, h blk, ln_1 attn_norm, "
    "ln_2 ffn_norm, attn.c_attn attn_qkv, attn.c_proj attn_output, mlp.c_fc ffn_up, mlp.c_proj ffn_down",
}
NAMES["gguf llama"] = NAMES["gguf"].replace("attn_qkv", "attn_q attn_k attn_v").replace("ffn_up", "ffn_gate ffn_up")


def architecture(config: ModelConfig) -> str:
    """In transformers' terms. GPT-2's block with RoPE is exactly GPT-NeoX."""
    return "llama" if config.block == "llama" else "gpt_neox" if config.positions == "rope" else "gpt2"


def _attention_columns(config: ModelConfig, gguf: bool) -> list[np.ndarray]:
    kind, size = architecture(config), config.head_dim
    heads = np.arange((config.heads + 2 * config.num_kv_heads) * size).reshape(-1, size)
    q, k, v = np.split(heads, [config.heads, config.heads + config.num_kv_heads])
    if kind == "gpt_neox" or (kind == "llama" and not gguf):  # their RoPE pairs i with i + size/2, ours neighbours
        q, k = (np.hstack([x[:, 0::2], x[:, 1::2]]) for x in (q, k))
    if kind == "llama":
        return [q.ravel(), k.ravel(), v.ravel()]
    k, v = (x.repeat(config.heads // config.num_kv_heads, axis=0) for x in (k, v))  # these two cannot share heads
    return [np.stack([q, k, v], axis=1 if kind == "gpt_neox" and not gguf else 0).ravel()]


def layout(config: ModelConfig, gguf: bool = False) -> dict[str, Part]:
    kind = architecture(config)
    table = NAMES[("gguf llama" if kind == "llama" else "gguf") if gguf else kind]
    names = {ours: theirs for ours, *theirs in map(str.split, table.split(", "))}
    inner, parts = config.mlp_dim, {}
    for name, role in roles_of(abstract_model(config)).items():
        *path, leaf = name.split(".")
        in_block = name.startswith("h.")
        prefix = f"{names['h'][0]}.{path[1]}." if in_block else ""
        module = ".".join(path[2:] if in_block else path)
        if module not in names or leaf not in ("weight", "bias"):  # an edit to the source added it
            continue
        columns: Sequence[np.ndarray | slice] = (
            [slice(inner), slice(inner, None)] if names[module][1:] else [slice(None)]
        )
        if module == "attn.c_attn":
            columns = _attention_columns(config, gguf)
        for theirs, own in zip(names[module], columns, strict=True):
            parts[f"{prefix}{theirs}.{leaf}"] = Part(name, own, role == "matrix" and (gguf or kind != "gpt2"))
    return parts


def their_shapes(config: ModelConfig) -> Params:
    ours, shapes = params_of(abstract_model(config)), {}
    for name, part in layout(config).items():
        *rows, columns = ours[part.ours].shape
        shape = *rows, len(np.arange(columns)[part.columns])
        shapes[name] = jax.ShapeDtypeStruct(shape[::-1] if part.transposed else shape, np.float32)
    return shapes


def to_ours(config: ModelConfig, theirs: Params) -> Params:
    """Empties `theirs` as it goes, to save memory."""
    shapes, parts = params_of(abstract_model(config)), layout(config)
    ours = {part.ours: np.empty(shapes[part.ours].shape, np.float32) for part in parts.values()}
    for name, part in parts.items():
        array = theirs.pop(name).T if part.transposed else theirs.pop(name)
        if architecture(config) == "gpt2":  # its arrays are the same as ours, so no copy is needed
            ours[part.ours] = np.asarray(array, np.float32)
        else:
            ours[part.ours][..., part.columns] = array
    return ours


def to_theirs(checkpoint: Checkpoint, gguf: bool = False) -> tuple[ModelConfig, Params]:
    """An equal model in a form that other programs have, under their names."""
    model = checkpoint.model
    require(type(model) is GPT, f"No other program has the code of {type(model).__name__}, so it cannot be exported.")
    require_unrounded(params_of(model))
    require_rebuildable(model)
    model = without_heads(model)
    config, weights = model.config, params_of(model)
    require(config.future is None, "No other format holds a future encoder. Train without --future-layers.")
    fits = config.block == "gpt2" or config.positions == "rope"
    require(fits, f"No other format holds --positions {config.positions} with --block llama. Train with RoPE.")
    require(config.block == "llama" or not config.rope_scaling, "No other format scales RoPE in GPT-2's block.")
    require(
        matches_outputs(model, checkpoint.tokenizer, None),
        "Other programs would run the stock architecture, which computes something else than this edited code does. "
        "Such a model cannot be exported.",
    )
    if config.positions == "sinusoidal":
        # GPT-2 does not scale its embeddings, so the table takes the factor. If the output shares that table,
        # the last norm gives the factor back.
        scale = math.sqrt(config.width)
        weights["wpe.weight"] = sinusoids(jnp.arange(config.context), config.width)
        weights["wte.weight"] = weights["wte.weight"] * scale
        if not config.untied:
            weights |= {name: weights[name] / scale for name in ("ln_f.weight", "ln_f.bias")}
        config = replace(config, positions="learned")
    parts = {name: (np.asarray(weights[p.ours])[..., p.columns], p) for name, p in layout(config, gguf).items()}
    return config, {name: array.T if part.transposed else array for name, (array, part) in parts.items()}
