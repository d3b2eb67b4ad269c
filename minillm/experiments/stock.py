"""A NumPy reference implementation of the built-in architectures, as transformers and llama.cpp compute them.

It is independent of the model's source, and is used only to check that the current code still computes the same logits.
Do not edit it when you change the model.
"""

import numpy as np

from minillm.core.parameters import Params
from minillm.model import ModelConfig


def logits(config: ModelConfig, params: Params, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the logits at the given positions of one sequence.

    Weights of another architecture raise a KeyError or a ValueError.
    """
    w = {name: np.asarray(array) for name, array in params.items()}
    time, width, size, llama = len(tokens), config.width, config.head_dim, config.block == "llama"

    def biased(x: np.ndarray, name: str) -> np.ndarray:
        return x if llama else x + w[f"{name}.bias"]

    def linear(x: np.ndarray, name: str, outputs: int) -> np.ndarray:
        return biased(x @ w[f"{name}.weight"], name).reshape(time, outputs)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return biased(_standardize(x, config.norm_epsilon, centered=not llama) * w[f"{name}.weight"], name)

    def block(x: np.ndarray, name: str) -> np.ndarray:
        qkv = linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn", width + 2 * config.num_kv_heads * size)
        q, k, v = np.split(qkv.reshape(time, -1, size).swapaxes(0, 1), [config.heads, -config.num_kv_heads])
        if config.positions == "rope":  # a pair of channels is a complex number
            q, k = ((np.ascontiguousarray(part).view(np.complex64) * rotations).view(np.float32) for part in (q, k))
        k, v = (part.repeat(config.heads // config.num_kv_heads, axis=0) for part in (k, v))
        heads = _softmax(np.where(np.tri(time, dtype=bool), q @ k.mT / size**0.5, -np.inf)) @ v
        x = x + linear(heads.swapaxes(0, 1).reshape(time, width), f"{name}.attn.c_proj", width)
        u = linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", (1 + llama) * config.mlp_dim)
        if llama:
            gate, up = np.split(u, 2, axis=1)
            u = gate * up * (1 + np.tanh(gate / 2)) / 2
        else:
            u = u * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u * u * u))) / 2
        return x + linear(u, f"{name}.mlp.c_proj", width)

    x = w["wte.weight"][tokens]
    rotations = _rotations(time, size if config.positions == "rope" else width, config)
    if config.positions == "learned":
        x = x + w["wpe.weight"][:time]
    elif config.positions == "sinusoidal":
        x = x * width**0.5 + (1j * rotations.conj()).view(np.float32)[:, :width]
    states = [x]
    for layer in range(config.layers):
        states.append(block(states[-1], f"h.{layer}"))
    features = norm(states[-1], "ln_f")

    if config.future and config.future.layers:
        x = _standardize(states[-1])
        if config.future.input == "all":
            mix_weights = _softmax(linear(x, "future.mix.query", len(states)))
            x = np.einsum("tl,ld,ltd->td", mix_weights, w["future.mix.gain"], _standardize(np.array(states)))
        for layer in range(config.future.layers):
            x = block(x, f"future.h.{layer}")
        features = features + linear(norm(x, "future.ln_f"), "future.fc_out", width)
    return features[positions] @ w["lm_head.weight" if config.untied else "wte.weight"].T


def _rotations(time: int, size: int, config: ModelConfig) -> np.ndarray:
    frequency = config.rope_base ** (-np.arange(0, size, 2) / size)
    if config.rope_scaling and config.positions == "rope":
        factor, low, high, context = config.rope_scaling
        frequency *= np.interp(context * frequency / (2 * np.pi), [low, high], [1 / factor, 1])
    return np.exp(1j * np.arange(time)[:, None] * frequency).astype(np.complex64)


def _standardize(x: np.ndarray, epsilon: float = 1e-5, centered: bool = True) -> np.ndarray:
    x = x - centered * x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _softmax(x: np.ndarray) -> np.ndarray:
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)
