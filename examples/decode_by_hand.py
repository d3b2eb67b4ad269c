"""Four decoders with no cache and no tricks: python examples/decode_by_hand.py MODEL PROMPT"""

import sys
from collections.abc import Callable

import jax
import numpy as np

import minillm

checkpoint = minillm.load(sys.argv[1])
tokenizer, context = checkpoint.tokenizer, checkpoint.model.config.context
prompt, end, new = tokenizer.encode_prompt(sys.argv[2]), tokenizer.end_of_text, 12
random = np.random.default_rng(0)
forward = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens)))


def next_logprobs(tokens: list[int]) -> np.ndarray:
    tokens = tokens[-context:]
    padded = np.zeros((1, min(context, len(prompt) + new)), int)  # one shape, so it is compiled once
    padded[0, : len(tokens)] = tokens
    return np.array(forward(checkpoint.model, padded), float)[0, len(tokens) - 1, : tokenizer.vocab_size]


def top_k(logprobs: np.ndarray, k: int = 5) -> int:
    kept = np.argsort(-logprobs)[:k]
    chances = np.exp(logprobs[kept])
    return int(random.choice(kept, p=chances / chances.sum()))


def top_p(logprobs: np.ndarray, p: float = 0.9) -> int:
    mass = np.exp(np.sort(logprobs)[::-1]).cumsum()
    return top_k(logprobs, k=(mass < p).sum() + 1)


def decode(choose: Callable[[np.ndarray], int]) -> list[int]:
    tokens: list[int] = []
    while len(tokens) < new and (token := choose(next_logprobs(prompt + tokens))) != end:
        tokens.append(token)
    return tokens


def beam_search(width: int) -> list[int]:
    """Grow the likeliest texts side by side. Finished ones are ranked by log-probability per token."""
    live: list[tuple[float, list[int]]] = [(0.0, [])]
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, new + 1):
        grown = []
        for total, tokens in live:
            logprobs = next_logprobs(prompt + tokens)
            grown += [(total + logprobs[i], [*tokens, int(i)]) for i in np.argsort(-logprobs)[: width + 1]]
        grown.sort(reverse=True)
        finished += [(total / length, tokens) for total, tokens in grown[:width] if tokens[-1] == end or length == new]
        finished = sorted(finished, reverse=True)[:width]
        live = [(total, tokens) for total, tokens in grown if tokens[-1] != end][:width]
        if len(finished) == width and live[0][0] / length <= finished[-1][0]:
            break
    return [token for token in finished[0][1] if token != end]


results = {"greedy": decode(lambda logprobs: int(logprobs.argmax())), "beam": beam_search(3)}
results |= {"top-k": decode(top_k), "top-p": decode(top_p)}
for name, tokens in results.items():
    print(f"{name}: {tokenizer.decode(tokens)!r}")
