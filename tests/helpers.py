import functools
import json
import os
import random
import subprocess
import sys

import jax
import numpy as np
import tokenizers
from flax import nnx
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from minillm import (
    GPT,
    Attention,
    Checkpoint,
    FutureConfig,
    ModelConfig,
)
from minillm.convert.huggingface_tokenizer import LLAMA_3_WORDS
from minillm.core.parameters import params_of
from minillm.experiments.model_class import abstract_model, assemble
from minillm.storage import runs
from minillm.tokenization.foreign import ForeignTokenizer, definition_of
from minillm.tokenization.tokenizer import Tokenizer, train_bpe
from minillm.training.compiled_step import CompiledStep

SENTENCES = ["the cat sat on the mat. ", "a dog ran in the park. ", "café naïve, déjà vu.\n", "we read good books. "]
# Without the numbers, nearly all of the training text would also occur in the validation text.
PROSE = "".join(f"{n * 37 % 400} {sentence}" for n, sentence in enumerate(random.Random(0).choices(SENTENCES, k=340)))
SMALL = dict(tokenizer="bytes", layers=1, heads=2, width=16, context=32, batch_size=8, steps=20, dropout=0.1)
BYTES = Tokenizer.from_merged()
FUTURE = FutureConfig(layers=1, lookahead=3)
LLAMA = dict(block="llama", heads=4, kv_heads=2, mlp_width=24, rope_base=500.0)
POSITIONS = ["rope", "sinusoidal", "learned"]


def flags(**settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", str(value))]


@functools.cache
def random_model(seed=0, scale=0.3, model_class=GPT, **settings):
    """Every weight is random and large, so that none can be ignored without showing."""
    config = ModelConfig(**dict(layers=2, heads=2, width=16, context=32) | settings)
    rng = np.random.default_rng(seed)
    weights = {
        name: np.float32(("ln_" in name and name.endswith("weight")) + scale * rng.standard_normal(x.shape))
        for name, x in params_of(abstract_model(config, model_class)).items()
    }
    return assemble(config, jax.device_put(weights), model_class)


def random_checkpoint(**settings):
    return Checkpoint(random_model(**settings), BYTES)


forward = jax.jit(lambda model, tokens: model(tokens))


def next_logprobs(model, tokens, length=None):
    """Without a cache. Padding on the right keeps to one compiled shape."""
    padded = np.zeros((1, length or model.config.context), np.int32)
    padded[0, : len(tokens)] = tokens
    logits = np.asarray(forward(model, padded), np.float64)[0, len(tokens) - 1]
    return logits - np.logaddexp.reduce(logits)


def stored_arrays(run, step):
    folder = runs.step_folder(run, step)
    return {name: (folder / name).read_bytes() for name in (runs.WEIGHTS, runs.OPTIMIZER)}


def spawn(*arguments, **environment):
    command = [sys.executable, "-m", "minillm", *map(str, arguments)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def wait_for(process, words):
    """Read the process's notes until one contains `words`."""
    assert any(words in line for line in process.stderr), f"it ended without saying {words!r}"


def documents(corpus):
    found = []
    for piece in corpus.pieces():
        found += [""] * piece.first
        found[-1] += piece.text
    return found


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | changes), "utf-8")


def step_for(model, loss=None, **settings):
    """The compiled step for a model's config and class."""
    from benchmarks.steps import plan_for
    from minillm.training.plan import OwnCode

    settings = dict(batch_size=8, optimizer="adamw") | settings
    return CompiledStep(plan_for(model.config, OwnCode(type(model), loss), **settings))


def first_step(model, rows, loss_weights=None, **settings):
    """The metrics of a real step on these rows of tokens, and the optimizer's state after it."""
    from benchmarks.steps import batch_of
    from minillm.core.train import dropout_rng

    step_fn, batch = step_for(model, batch_size=len(rows), **settings), batch_of(rows)
    batch = batch if loss_weights is None else batch._replace(loss_weights=np.float32(loss_weights))
    state = step_fn.make_state(jax.tree.map(np.array, params_of(model)))
    state, metrics = step_fn(state, batch, dropout_rng(np.uint32(0), 0, len(rows)), 0.01)
    return jax.tree.map(float, metrics), state.opt_state


def with_attention(**methods):
    attention = type("Variant", (Attention,), methods)

    class Variant(GPT):
        def __init__(self, config, *, key):
            super().__init__(config, key=key)
            for block in self.h:
                block.attn = attention(config, nnx.Rngs(key))

    return Variant


OURS = train_bpe([PROSE, "12 12 12 \n\n\n"], 298)


def library(digits=False, prefix=False):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition_of(OURS)))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    steps = [tokenizers.pre_tokenizers.Digits(True)] * digits + [
        tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    ]
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    return tokenizer


@functools.cache
def family(name):
    """A small tokenizer.json that is built as that family's is."""
    if name in ("digits", "prefix"):
        return library(**{name: True})
    if name == "llama 3":
        made = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
        split = pre_tokenizers.Split(tokenizers.Regex(LLAMA_3_WORDS), "isolated")
        made.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        made.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        made.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet))
    elif name == "unigram":
        pieces = ["<unk>", *"▁theca12é.", "▁the", "▁cat"]
        made = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
        made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        made.decoder = decoders.Metaspace()
    else:
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("a", "t"), ("▁", "c")]
        pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca.", *map("".join, merges)]
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        made = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        if name == "llama 2":
            made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
        made.decoder = decoders.Sequence(list(steps))
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", made.token_to_id("<s>"))])
    return made


@functools.cache
def foreign(name):
    start, end = map(family(name).token_to_id, ("<s>", "</s>"))
    return ForeignTokenizer(json.loads(family(name).to_str()), start, [end], name not in ("digits", "prefix"))


def llama_cpp(*command, ending=b"\n\n"):
    """llama.cpp prints from a thread that it does not wait for, so on a busy machine its output can be cut short."""
    for _ in range(10):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=120)
        if done.stdout.endswith(ending):
            break
    return done.stdout
