"""The names and shapes of the weights in other formats. Each architecture has one table, for both import and export."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from minillm.checkpoint import Checkpoint, require_full_precision
from minillm.core.parameters import Params, params_of, roles_of
from minillm.core.positions import sinusoids
from minillm.errors import require
from minillm.experiments.model_class import abstract_model, require_rebuildable, without_heads
from minillm.experiments.model_outputs import matches_outputs
from minillm.model import GPT, ModelConfig


class Part(NamedTuple):
    """Defines an array of another format as some columns of one of our arrays, optionally transposed."""

    ours: str
    columns: np.ndarray | slice
    transposed: bool


# Each entry is our module's name, followed by its name in the other format. If that format splits our array into
# several, they are listed in the order of our columns.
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
    """Return the `model_type` in transformers. GPT-2's block with RoPE is exactly GPT-NeoX."""
    return "llama" if config.block == "llama" else "gpt_neox" if config.positions == "rope" else "gpt2"


def _attention_columns(config: ModelConfig, gguf: bool) -> list[np.ndarray]:
    kind, size = architecture(config), config.head_dim
    heads = np.arange((config.heads + 2 * config.num_kv_heads) * size).reshape(-1, size)
    q, k, v = np.split(heads, [config.heads, config.heads + config.num_kv_heads])
    # RoPE in transformers rotates dimension i with i + size/2, while ours rotates adjacent dimensions.
    if kind == "gpt_neox" or (kind == "llama" and not gguf):
        q, k = (np.hstack([x[:, 0::2], x[:, 1::2]]) for x in (q, k))
    if kind == "llama":
        return [q.ravel(), k.ravel(), v.ravel()]
    # GPT-2 and GPT-NeoX have no grouped-query attention, so the shared key and value heads are repeated.
    k, v = (x.repeat(config.heads // config.num_kv_heads, axis=0) for x in (k, v))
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
        if module not in names or leaf not in ("weight", "bias"):  # a parameter added by editing the source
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
    """Convert Hugging Face weights to our layout. Each array is removed from `theirs` once used, to save memory."""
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
    """Return the config and weights of an equivalent model, in the layout of transformers or of GGUF."""
    model = checkpoint.model
    require(type(model) is GPT, f"Other programs do not implement {type(model).__name__}, so it cannot be exported.")
    require_full_precision(params_of(model))
    require_rebuildable(model)
    model = without_heads(model)
    config, weights = model.config, params_of(model)
    require(config.future is None, "A future encoder cannot be exported. Train without --future-layers.")
    fits = config.block == "gpt2" or config.positions == "rope"
    require(fits, f"--positions {config.positions} with --block llama cannot be exported. Train with RoPE.")
    require(config.block == "llama" or not config.rope_scaling, "Scaled RoPE in a GPT-2 block cannot be exported.")
    require(
        matches_outputs(model, checkpoint.tokenizer, None),
        "The edited code gives different outputs from the unmodified architecture that other programs would run, "
        "so this model cannot be exported.",
    )
    if config.positions == "sinusoidal":
        # GPT-2 does not scale its embeddings, so the scale is folded into the embedding table. If the LM head is tied
        # to that table, the final norm's weight and bias are divided by the scale to compensate.
        scale = math.sqrt(config.width)
        weights["wpe.weight"] = sinusoids(jnp.arange(config.context), config.width)
        weights["wte.weight"] = weights["wte.weight"] * scale
        if not config.untied:
            weights |= {name: weights[name] / scale for name in ("ln_f.weight", "ln_f.bias")}
        config = replace(config, positions="learned")
    parts = {name: (np.asarray(weights[p.ours])[..., p.columns], p) for name, p in layout(config, gguf).items()}
    return config, {name: array.T if part.transposed else array for name, (array, part) in parts.items()}
