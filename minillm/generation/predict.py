"""The distribution of the next token, for `predict` and the plots."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from minillm.checkpoint import Checkpoint
from minillm.core.decode import State, prefill, window_start
from minillm.core.sampling import apply_filters
from minillm.errors import NotFinite, as_strings, check_range, require
from minillm.experiments.inspection import run_heads
from minillm.experiments.kv_check import Uncached
from minillm.generation.generate import check_cache, decoding_config
from minillm.generation.options import Options, Sample, explains_strategy_keywords
from minillm.generation.texts import begin_texts
from minillm.model import GPT
from minillm.system import devices


@dataclass(frozen=True)
class Candidate:
    token: int
    piece: str
    probability: float  # under the model's unfiltered distribution
    sampling_probability: float  # after temperature and filters; 0 if a filter removes the token
    kept: bool


@dataclass(frozen=True)
class Prediction:
    candidates: list[Candidate]  # most likely first
    entropy: float  # the entropy of the unfiltered distribution, in nats
    sampling_entropy: float
    kept: int  # the number of tokens in the whole vocabulary that pass the filters
    lookahead: list[list[Candidate]]  # each look-ahead head's candidates, given the most likely tokens before it


def visible_tokens(checkpoint: Checkpoint, prompt: str) -> list[int]:
    """Return the tokens of the prompt that are inside the context window, as in `generate`."""
    tokens = checkpoint.tokenizer.encode_prompt(prompt)
    return tokens[window_start(len(tokens), checkpoint.model.config.context) :]


@jax.jit
def _logits_ahead(model: GPT, state: State) -> jax.Array:
    seen, _ = state.feed(model, state.last_token)
    # Draft heads cover only part of the vocabulary. The other logits stay at -inf.
    logits = jnp.full((model.config.lookahead, model.config.vocab_size), -jnp.inf)
    if model.future:
        for row, hidden in enumerate(run_heads(model, seen).future_features[1:], 1):
            own = model.future.logits(model, hidden[0, 0])
            logits = logits.at[row, : len(own)].set(own)
    return logits.at[0].set(model.logits(seen.features[:, 0])[0])


def next_logits(checkpoint: Checkpoint, prompt: str) -> np.ndarray:
    """Return logits of shape [lookahead, vocab]: for the next token, and then from each look-ahead head."""
    texts = begin_texts(checkpoint, as_strings([prompt]), Options(max_new_tokens=1))
    with devices.explain_memory("Shorten --prompt."):
        model: Any = checkpoint.model if check_cache(checkpoint.model, texts) else Uncached(checkpoint.model)
        state = prefill(model, texts)
        logits = np.array(_logits_ahead(model, state))[:, : checkpoint.tokenizer.vocab_size]
    if np.isnan(logits).any():
        raise NotFinite
    return logits


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores.astype(np.float64) - scores.max())
    return weights / weights.sum()


def entropy(probabilities: np.ndarray) -> float:
    possible = probabilities[probabilities > 0]
    return abs(float(possible @ np.log(possible)))


@explains_strategy_keywords
def predict(checkpoint: Checkpoint, prompt: str, *, strategy: Sample | None = None, top: int = 10) -> Prediction:
    """Return the `top` most likely next tokens, with their probabilities before and after the sampling filters."""
    check_range("top", top, 1, 2**22)
    require(strategy is None or isinstance(strategy, Sample), "predict supports only strategy=Sample(...).")
    logits = next_logits(checkpoint, prompt)
    kept = np.array(jax.jit(apply_filters)(decoding_config(checkpoint, Options(strategy or Sample())), logits))

    def candidates(row: int) -> list[Candidate]:
        own, sampling = softmax(logits[row]), softmax(kept[row])
        return [
            Candidate(i, checkpoint.tokenizer.piece(i), float(own[i]), float(sampling[i]), bool(kept[row, i] > -np.inf))
            for i in np.argsort(-own, kind="stable")[:top].tolist()
        ]

    return Prediction(
        candidates=candidates(0),
        entropy=entropy(softmax(logits[0])),
        sampling_entropy=entropy(softmax(kept[0])),
        kept=int(np.isfinite(kept[0]).sum()),
        lookahead=[candidates(row) for row in range(1, len(logits))],
    )
