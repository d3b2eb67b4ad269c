"""The allowed values of a model's settings. This file does not import JAX, so that `minillm --help` is fast."""

MAX_CONTEXT = 2**16
MODEL_LIMITS: dict[str, tuple[float, float]] = {
    "vocab_size": (2, 2**22),
    "context": (1, MAX_CONTEXT),
    "layers": (1, 256),
    "heads": (1, 1024),
    "width": (1, 2**16),
    "dropout": (0.0, 0.99),
    "embedding_std": (1e-6, 100.0),
    "kv_heads": (1, 1024),
    "mlp_width": (1, 2**18),
    "rope_base": (1.0, 1e12),
    "norm_epsilon": (1e-12, 1.0),
    "future_layers": (0, 256),
    "lookahead": (1, 16),
}
