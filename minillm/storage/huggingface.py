"""GPT-2 in Hugging Face's layout, in and out, without torch."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from minillm.checkpoint import Checkpoint
from minillm.errors import UsageError, require
from minillm.model.config import ModelConfig
from minillm.model.positions import sinusoids
from minillm.model.weights import Weights, assemble, skeleton, weights_of
from minillm.progress import log
from minillm.storage.native import new_folder, write_arrays, write_json
from minillm.text.bpe import recover_merges
from minillm.text.tokenizer import END_OF_TEXT, Tokenizer, spell

Finder = Callable[[str], Path | None]  # a file of the model by name, from a folder or the hub
# Our name for each size, with GPT2Config's name and default.
SIZES = {
    "vocab_size": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
}
# GPT2Config's options that change the result, with the values that we implement. The first is the default.
OPTIONS: dict[str, tuple] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "quantization_config": (None,),
}
_MASKS = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # stored beside the weights, but not parameters


def read(source: str, find: Finder) -> Checkpoint:
    settings = _read_json(find("config.json"))
    require(settings, f"{source} is not a model: it has no checkpoint.json, run.json or config.json.")
    kind = settings.get("model_type")
    require(kind == "gpt2", f"{source} is a {kind!r} model. Only the GPT-2 architecture can be opened.")
    sizes = {ours: settings.get(theirs, default) for ours, (theirs, default) in SIZES.items()}
    config = ModelConfig(**sizes, positions="learned", untied=not settings.get("tie_word_embeddings", True))
    for option, values in (OPTIONS | {"n_inner": (None, 4 * config.width)}).items():
        value = settings.get(option, values[0])
        require(value in values, f"{source} sets {option} to {value!r}, and minillm implements only {values[0]!r}.")
    weights = _read_weights(source, find, config)
    return Checkpoint(assemble(config, weights), _read_tokenizer(source, find, config))


def _read_json(file: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} is not a valid JSON object ({error}). Download or save it again.") from None


def _read_weights(source: str, find: Finder, config: ModelConfig) -> Weights:
    names = ["model.safetensors"]
    if not find(names[0]):
        names = sorted(set(_read_json(find("model.safetensors.index.json")).get("weight_map", {}).values()))
    require(
        names,
        f"{source} has no model.safetensors. Pickled weights (pytorch_model.bin) can run code and are never opened: "
        "convert them with transformers' save_pretrained.",
    )
    weights = {}
    for name in names:
        file = find(name)
        require(file, f"{source} lacks {name}, one of its shards. Download or save it again.")
        try:
            with safetensors.safe_open(str(file), "numpy") as stored:
                for key in stored.keys():  # noqa: SIM118 (not a dict)
                    if not _MASKS.fullmatch(short := key.removeprefix("transformer.")):
                        weights[short] = stored.get_tensor(key).astype(np.float32, copy=False)
        except safetensors.SafetensorError as error:
            raise UsageError(f"{file} is damaged ({error}). Download or save it again.") from None
    if not config.untied and np.array_equal(weights.get("lm_head.weight", ()), weights.get("wte.weight", ())):
        weights.pop("lm_head.weight", None)
    expected, found = ({key: x.shape for key, x in named.items()} for named in (weights_of(skeleton(config)), weights))
    for key in expected | found:
        have, want = found.get(key, "absent"), expected.get(key, "absent")
        require(have == want, f"{source}: weight {key} is {have}, but for its config.json it should be {want}.")
    return weights


def _read_tokenizer(source: str, find: Finder, config: ModelConfig) -> Tokenizer:
    if stored := _read_json(find("tokenizer.json")):
        splitter, model = stored.get("pre_tokenizer") or {}, stored.get("model", {})
        plain = (
            model.get("type", "BPE") == "BPE" and splitter.get("type") == "ByteLevel" and not stored.get("normalizer")
        )
        plain = plain and splitter.get("use_regex", True) and not splitter.get("add_prefix_space")
        require(plain, f"{source}: tokenizer.json is not GPT-2's plain byte-level BPE, the only kind implemented.")
        added = {token["content"]: token["id"] for token in stored.get("added_tokens", [])}
        vocabulary, merges = model["vocab"], model["merges"]
    elif (vocabulary := _read_json(find("vocab.json"))) and (file := find("merges.txt")):
        added = _read_json(find("added_tokens.json"))
        merges = [line for line in file.read_text("utf-8").splitlines() if line and not line.startswith("#version")]
    else:
        require(
            config.vocab_size == 50257, f"{source} has no tokenizer. Add tokenizer.json, or vocab.json and merges.txt."
        )
        log.info(f"{source} has no tokenizer files, so GPT-2's tokenizer is used.")
        return Tokenizer.gpt2()
    extra = sorted(set(added) - {END_OF_TEXT})
    require(not extra, f"{source}: added tokens other than {END_OF_TEXT} are not implemented, and it has {extra[:3]}.")
    # tiktoken has no list of merges: it merges in the order of the ids.
    made = ["".join(pair.split(" ") if isinstance(pair, str) else pair) for pair in merges]
    by_id = [piece for piece in sorted(vocabulary, key=vocabulary.get) if len(piece) > 1 and piece != END_OF_TEXT]
    require(made == by_id, f"{source}: only tokenizers whose ids follow their merges one for one are implemented.")
    return Tokenizer.from_vocabulary(vocabulary | added)


def export(checkpoint: Checkpoint, out: str | os.PathLike[str]) -> None:
    """Write a new folder that transformers' AutoModelForCausalLM and AutoTokenizer open."""
    config, tokenizer = checkpoint.model.config, checkpoint.tokenizer
    require(config.future is None, "GPT-2's format cannot hold a future encoder. Train without --future-layers.")
    require(
        config.positions != "rope",
        "GPT-2's format cannot hold RoPE. Train again with --positions learned or sinusoidal.",
    )
    weights = weights_of(checkpoint.model)
    if config.positions == "sinusoidal":
        # GPT-2 does not scale its embeddings, so the table takes the factor. If the output shares that table,
        # the last norm gives the factor back.
        scale = math.sqrt(config.width)
        weights["wpe.weight"] = sinusoids(jnp.arange(config.context), config.width)
        weights["wte.weight"] = weights["wte.weight"] * scale
        if not config.untied:
            weights |= {name: weights[name] / scale for name in ("ln_f.weight", "ln_f.bias")}
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "tie_word_embeddings": not config.untied,
        **{theirs: getattr(config, ours) for ours, (theirs, _) in SIZES.items()},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], config.dropout),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.end_of_text),
    }
    merges = "".join(f"{spell(left)} {spell(right)}\n" for left, right in recover_merges(tokenizer))
    named = {name if name.startswith("lm_head") else f"transformer.{name}": x for name, x in weights.items()}
    with new_folder(Path(out).expanduser()) as folder:
        write_json(folder / "config.json", settings)
        write_arrays(folder / "model.safetensors", named, {"format": "pt"})
        write_json(folder / "vocab.json", tokenizer.vocabulary)
        (folder / "merges.txt").write_text("#version: 0.2\n" + merges, "utf-8")
        write_json(
            folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "model_max_length": config.context}
        )
