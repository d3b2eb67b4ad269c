"""Reading and writing Hugging Face models without torch: GPT-2, Llama, and the variant of GPT-NeoX that we export."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.checkpoint import Checkpoint, describe_shape_mismatch, read_arrays, write_arrays
from minillm.convert import layouts
from minillm.convert.huggingface_tokenizer import Files, write_tokenizer
from minillm.core.parameters import Params
from minillm.errors import UsageError, require
from minillm.limits import MAX_CONTEXT
from minillm.model import ModelConfig
from minillm.system import disk
from minillm.system.progress import log
from minillm.tokenization.chat_template import chat_ends


class Architecture(NamedTuple):
    name: str  # the name of the transformers class
    prefix: str  # the prefix of every weight's name, except the LM head's
    fixed: dict[str, Any]  # the minillm settings that the architecture implies
    sizes: dict[str, str]  # maps each minillm setting to its key in config.json
    options: dict[str, tuple[Any, ...]]  # keys that affect the outputs: their default, then the supported values
    tied: bool = False  # the default of tie_word_embeddings in transformers


_SIZES = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "rope_base": "rope_theta",
}
_DEFAULTS = {"rope_theta": 10000.0, "num_key_value_heads": None, "n_inner": None}  # defaults for older configs
_GELU, _NO, _YES = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), (False, False), (True, True)
ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        "transformer.",
        {"positions": "learned"},
        {
            "vocab_size": "vocab_size",
            "context": "n_positions",
            "layers": "n_layer",
            "heads": "n_head",
            "width": "n_embd",
            "mlp_width": "n_inner",
            "norm_epsilon": "layer_norm_epsilon",
        },
        {
            "activation_function": ("gelu_new", *_GELU),
            "scale_attn_weights": _YES,
            "scale_attn_by_inverse_layer_idx": _NO,
            "add_cross_attention": _NO,
        },
        tied=True,
    ),
    "gpt_neox": Architecture(
        "GPTNeoXForCausalLM",
        "gpt_neox.",
        {},
        _SIZES | {"norm_epsilon": "layer_norm_eps"},
        {"use_parallel_residual": (True, False), "hidden_act": ("gelu", *_GELU), "attention_bias": _YES}
        | {"partial_rotary_factor": (0.25, 1.0)},
    ),
    "llama": Architecture(
        "LlamaForCausalLM",
        "model.",
        {"block": "llama"},
        _SIZES | {"kv_heads": "num_key_value_heads", "norm_epsilon": "rms_norm_eps"},
        {"hidden_act": ("silu", "silu", "swish"), "attention_bias": _NO, "mlp_bias": _NO}
        | {"partial_rotary_factor": (1.0, 1.0)},
    ),
}
# GPT-NeoX uses these names in transformers 4.
OLDER_NAMES = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}
LLAMA_3_SCALING = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")  # stored tensors that are not parameters


def read_config(files: Files) -> ModelConfig:
    source, settings = files.source, files.json("config.json")
    merge = "Merge it into its base model with peft's merge_and_unload, and save the result to a new folder."
    require(not files.find("adapter_config.json"), f"{source} contains an adapter, such as LoRA. {merge}")
    require(settings, f"{source} is not a model: it has no checkpoint.json, run.json or config.json.")
    kind = settings.get("model_type")
    require(kind in ARCHITECTURES, f"{source} is a {kind!r} model. Only {', '.join(ARCHITECTURES)} can be loaded.")
    theirs = ARCHITECTURES[str(kind)]
    settings = _DEFAULTS | {OLDER_NAMES.get(name, name): value for name, value in settings.items()} | settings
    for ours in "context", "layers", "heads", "width":  # the standard keys take precedence over GPT-2's keys
        if _SIZES[ours] in settings:
            settings[theirs.sizes[ours]] = settings[_SIZES[ours]]
    for name in "rope_parameters", "rope_scaling":
        rope = settings.get(name) or {}
        scaling = rope.get("rope_type", rope.get("type", "default"))
        known = scaling == "default" or (scaling, kind) == ("llama3", "llama")
        require(known, f"{source} sets {name} to {scaling!r}, but the only supported scaled RoPE is Llama 3's.")
        settings |= rope | {"rope_type": scaling} if rope else {}
    lacking = [name for name in theirs.sizes.values() if name not in settings]
    require(not lacking, f"{source} is missing {', '.join(lacking)}. Fix its config.json, or save it again.")
    sizes = {ours: settings[name] for ours, name in theirs.sizes.items()}
    if settings.get("rope_type") == "llama3":
        sizes["rope_scaling"] = tuple(map(settings.get, LLAMA_3_SCALING))
        require(None not in sizes["rope_scaling"], f"{source}: Llama 3's RoPE needs {', '.join(LLAMA_3_SCALING)}.")
    if kind != "gpt2" and type(sizes["context"]) is int and sizes["context"] > MAX_CONTEXT:
        log.info(f"{source} has {sizes['context']:,} positions, and minillm uses the first {MAX_CONTEXT:,}.")
        sizes["context"] = MAX_CONTEXT
    if type(sizes.get("rope_base")) is int:
        sizes["rope_base"] = float(sizes["rope_base"])
    try:
        config = ModelConfig(**sizes | theirs.fixed, untied=not settings.get("tie_word_embeddings", theirs.tied))
    except UsageError as error:
        raise UsageError(f"{source} has a shape that minillm cannot build: {error}") from None
    common = {"quantization_config": (None, None), "head_dim": (None, config.head_dim, None), "is_causal": _YES}
    for option, (default, *implemented) in (theirs.options | common).items():
        value = settings.get(option, default)
        require(value in implemented, f"{source} sets {option} to {value!r}, but minillm supports {implemented[0]!r}.")
    return config


def read_params(files: Files, config: ModelConfig) -> Params:
    source, names = files.source, ["model.safetensors"]
    if not files.find(names[0]):
        names = sorted(set(files.json("model.safetensors.index.json").get("weight_map", {}).values()))
    require(
        names,
        f"{source} has no model.safetensors (if offline, it is not cached). Pickled weights (pytorch_model.bin) can "
        "run code, so they are never loaded. Convert them with transformers' save_pretrained.",
    )
    prefix = ARCHITECTURES[layouts.architecture(config)].prefix
    weights: Params = {}
    for name in names:
        if not (file := files.find(name)):
            raise UsageError(f"{source} is missing the shard {name}. Download or save it again.")
        weights |= {key.removeprefix(prefix): x for key, x in read_arrays(file).items() if not _BUFFERS.search(key)}
    theirs = {part.ours: name for name, part in layouts.layout(config).items()}
    for output in {"lm_head.weight", "embed_out.weight"} & set(weights):
        # With tied embeddings, the matrix may be stored under either name, or both.
        place = theirs["lm_head.weight" if config.untied else "wte.weight"]
        weights.setdefault(place, weights[output])
        if output != place and np.array_equal(weights[place], weights[output]):
            del weights[output]
    cause = describe_shape_mismatch(weights, layouts.their_shapes(config))
    require(
        not cause, f"The weights of {source} do not match what the current code builds from its config.json: {cause}."
    )
    return layouts.to_ours(config, weights)


def write_checkpoint(checkpoint: Checkpoint, out: Path) -> None:
    """Write a new folder that transformers can load with AutoModelForCausalLM and AutoTokenizer."""
    (config, weights), tokenizer = layouts.to_theirs(checkpoint), checkpoint.tokenizer
    kind = layouts.architecture(config)
    theirs, ends = ARCHITECTURES[kind], chat_ends(tokenizer)
    settings = {
        "model_type": kind,
        "architectures": [theirs.name],
        "tie_word_embeddings": not config.untied,
        "bos_token_id": tokenizer.start,
        "eos_token_id": ends if ends[1:] else ends[0],
        "pad_token_id": tokenizer.pad,
        **{name: getattr(config, ours) for ours, name in theirs.sizes.items()},
        **{name: values[1] for name, values in theirs.options.items()},
    }
    if kind == "gpt2":
        settings |= dict.fromkeys(["embd_pdrop", "resid_pdrop"], config.dropout)
        settings["attn_pdrop"] = config.dropout * config.attention_dropout
    else:
        settings["intermediate_size"] = config.mlp_dim
    if config.rope_scaling:
        settings["rope_scaling"] = dict(zip(LLAMA_3_SCALING, config.rope_scaling, strict=True), rope_type="llama3")
    if kind == "gpt_neox":
        settings |= {old: settings[new] for old, new in OLDER_NAMES.items()}
    named = {
        (name if name.startswith(("lm_head", "embed_out")) else theirs.prefix + name): x for name, x in weights.items()
    }
    with disk.new_folder(out) as folder:
        disk.write_json(folder / "config.json", settings)
        write_arrays(folder / "model.safetensors", named, {"format": "pt"})
        write_tokenizer(tokenizer, config.context, folder)
