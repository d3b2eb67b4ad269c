"""Exporting a model as a GGUF file, for llama.cpp and the programs built on it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minillm.checkpoint import Checkpoint
from minillm.convert import layouts
from minillm.convert.huggingface_tokenizer import merges_of, word_splitting
from minillm.core.positions import frequencies
from minillm.errors import import_extra, require
from minillm.model import ModelConfig
from minillm.system import disk
from minillm.tokenization.chat_template import chat_ends
from minillm.tokenization.foreign import definition_of
from minillm.tokenization.tokenizer import Tokenizer

BLOCK = 32  # q8_0 stores one scale for each block of this many consecutive weights


def write_checkpoint(checkpoint: Checkpoint, out: Path, quantize: str | None) -> None:
    gguf = import_extra("gguf", "gguf", "GGUF files need")
    require(not out.exists(), f"{out} already exists and would be overwritten. Choose a new name.")
    (config, weights), tokenizer = layouts.to_theirs(checkpoint, gguf=True), checkpoint.tokenizer
    uneven = f"This model's width, {config.width}, is not a multiple of {BLOCK}. Remove --quantize."
    require(not quantize or config.width % BLOCK == 0, uneven)
    kind = layouts.architecture(config).replace("_", "")
    if kind == "gptneox":  # llama.cpp does not support tied embeddings for GPT-NeoX
        weights.setdefault("output.weight", weights["token_embd.weight"])
    if config.rope_scaling:  # llama.cpp divides each RoPE frequency by a stored factor
        plain, scaled = (frequencies(config.head_dim, config.rope_base, x) for x in (None, config.rope_scaling))
        weights["rope_freqs.weight"] = plain / scaled
    if (table := weights.get("position_embd.weight")) is not None:
        # llama.cpp rounds the context up to a multiple of 256, and aborts at a position that has no embedding.
        weights["position_embd.weight"] = np.pad(table, [(0, -len(table) % 256), (0, 0)], "edge")
        config = replace(config, context=len(weights["position_embd.weight"]))  # the two must agree
    with disk.new_file(out) as aside:
        writer = gguf.GGUFWriter(aside, kind)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantize else gguf.LlamaFileType.ALL_F32)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe_model(writer, config, kind)
        _describe_tokenizer(writer, tokenizer, gguf.TokenType)
        for name, array in weights.items():
            # Remove the rows that only pad the vocabulary.
            rows = tokenizer.vocab_size if name in ("token_embd.weight", "output.weight") else None
            array = np.ascontiguousarray(array[:rows], np.float32)
            in_blocks = array.ndim == 2 and array.shape[1] % BLOCK == 0 and name != "position_embd.weight"
            stored = gguf.GGMLQuantizationType["Q8_0" if quantize and in_blocks else "F32"]
            writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _describe_model(writer: Any, config: ModelConfig, kind: str) -> None:
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_dim)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    if config.positions == "rope":
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_base)
    if kind == "llama":
        writer.add_head_count_kv(config.num_kv_heads)
        writer.add_layer_norm_rms_eps(config.norm_epsilon)
    else:
        writer.add_layer_norm_eps(config.norm_epsilon)
    if kind == "gptneox":
        writer.add_parallel_residual(False)


def _describe_tokenizer(writer: Any, tokenizer: Tokenizer, types: Any) -> None:
    definition = definition_of(tokenizer)
    splitting = word_splitting(definition)
    remedy = "Export a folder instead."
    require(not tokenizer.separator, f"llama.cpp cannot append this model's separator to a prompt. {remedy}")
    require(
        splitting,
        "GGUF export supports only tokenizers like those of GPT-2, SmolLM and Llama 3. It does not support "
        f"tokens for whole symbols such as phonemes, split Korean syllables, or BPE with combining marks. {remedy}",
    )
    ends = chat_ends(tokenizer)
    require(len(ends) <= 3, f"GGUF supports at most three end tokens. {remedy}")
    added = {x["id"]: types.CONTROL if x["special"] else types.USER_DEFINED for x in definition["added_tokens"]}
    vocabulary = tokenizer.vocabulary
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(sorted(vocabulary, key=vocabulary.__getitem__))
    writer.add_token_types([int(added.get(token, types.NORMAL)) for token in range(len(vocabulary))])
    writer.add_token_merges(merges_of(definition) or ["no merge"])  # a dummy entry, as the list cannot be empty
    writer.add_bos_token_id(tokenizer.start)
    for kind, token in zip(["eos", "eot", "eom"], ends, strict=False):  # end of text, of turn and of message
        writer.add_uint32(f"tokenizer.ggml.{kind}_token_id", token)
    if tokenizer.pad is not None:
        writer.add_pad_token_id(tokenizer.pad)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    writer.add_add_bos_token(tokenizer.starts_prompts)
