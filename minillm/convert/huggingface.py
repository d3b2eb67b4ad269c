"""Models in Hugging Face's layout, in and out, without torch: GPT-2, Llama, and GPT-NeoX as we export it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.checkpoint import Checkpoint, misfit, read_arrays, write_arrays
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
    name: str  # of transformers' class
    prefix: str  # of all weights but the output matrix
    fixed: dict[str, Any]  # our settings that it implies
    sizes: dict[str, str]  # our name for each, and theirs
    options: dict[str, tuple[Any, ...]]  # that change the result: their default, then the values that we implement
    tied: bool = False  # their default


_SIZES = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "rope_base": "rope_theta",
}
_UNSTATED = {"rope_theta": 10000.0, "num_key_value_heads": None, "n_inner": None}  # older configs lack these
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
OLDER_NAMES = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}  # GPT-NeoX's, in transformers 4
LLAMA_3_SCALING = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")  # stored beside the weights, but no parameters


def read_config(files: Files) -> ModelConfig:
    source, settings = files.source, files.json("config.json")
    merge = "Merge it into its base first, with peft's merge_and_unload, and save that to a new folder."
    require(not files.find("adapter_config.json"), f"{source} holds an adapter, such as LoRA. {merge}")
    require(settings, f"{source} is not a model: it has no checkpoint.json, run.json or config.json.")
    kind = settings.get("model_type")
    require(kind in ARCHITECTURES, f"{source} is a {kind!r} model. Only {', '.join(ARCHITECTURES)} can be opened.")
    theirs = ARCHITECTURES[str(kind)]
    settings = _UNSTATED | {OLDER_NAMES.get(name, name): value for name, value in settings.items()} | settings
    for ours in "context", "layers", "heads", "width":  # the names of other models win over GPT-2's own
        if _SIZES[ours] in settings:
            settings[theirs.sizes[ours]] = settings[_SIZES[ours]]
    for name in "rope_parameters", "rope_scaling":
        rope = settings.get(name) or {}
        scaling = rope.get("rope_type", rope.get("type", "default"))
        known = scaling == "default" or (scaling, kind) == ("llama3", "llama")
        require(known, f"{source} sets {name} to {scaling!r}, and the only scaled RoPE in minillm is Llama 3's.")
        settings |= rope | {"rope_type": scaling} if rope else {}
    lacking = [name for name in theirs.sizes.values() if name not in settings]
    require(not lacking, f"{source} lacks {', '.join(lacking)}. Complete its config.json, or save it again.")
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
        require(
            value in implemented, f"{source} sets {option} to {value!r}, and minillm implements {implemented[0]!r}."
        )
    return config


def read_params(files: Files, config: ModelConfig) -> Params:
    source, names = files.source, ["model.safetensors"]
    if not files.find(names[0]):
        names = sorted(set(files.json("model.safetensors.index.json").get("weight_map", {}).values()))
    require(
        names,
        f"{source} has no model.safetensors, or offline, none in the cache. Pickled weights (pytorch_model.bin) can "
        "run code and are never opened: convert them with transformers' save_pretrained.",
    )
    prefix = ARCHITECTURES[layouts.architecture(config)].prefix
    weights: Params = {}
    for name in names:
        if not (file := files.find(name)):
            raise UsageError(f"{source} lacks {name}, one of its shards. Download or save it again.")
        weights |= {key.removeprefix(prefix): x for key, x in read_arrays(file).items() if not _BUFFERS.search(key)}
    theirs = {part.ours: name for name, part in layouts.layout(config).items()}
    for output in {"lm_head.weight", "embed_out.weight"} & set(weights):
        # A tied table may be stored under either name, or both.
        place = theirs["lm_head.weight" if config.untied else "wte.weight"]
        weights.setdefault(place, weights[output])
        if output != place and np.array_equal(weights[place], weights[output]):
            del weights[output]
    cause = misfit(weights, layouts.their_shapes(config))
    require(not cause, f"{source} does not fit its config.json under today's code: {cause}.")
    return layouts.to_ours(config, weights)


def write_checkpoint(checkpoint: Checkpoint, out: Path) -> None:
    """A new folder that transformers' AutoModelForCausalLM and AutoTokenizer open."""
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
