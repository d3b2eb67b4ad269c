"""minillm's whole public API. Every other name is private, and may change."""

from importlib import import_module
from typing import Any

_PUBLIC = {
    "model.config": ["ModelConfig", "FutureConfig"],
    "model.gpt": ["GPT", "Activations"],
    "model.weights": ["count_parameters", "ParameterCount"],
    "checkpoint": ["Checkpoint"],
    "storage.sources": ["load", "load_tokenizer", "save"],
    "storage.huggingface": ["export"],
    "text.corpus": ["Corpus"],
    "training.config": ["TrainConfig"],
    "training.loop": ["train", "TrainResult"],
    "evaluation": ["perplexity", "Evaluation", "TokenScore"],
    "decoding.strategies": ["Greedy", "Sample", "Beam"],
    "decoding.generation": ["generate", "stream", "Completion"],
    "insight": ["tokenize", "Tokenization", "predict", "Prediction", "Candidate"],
    "comparison": ["compare", "Comparison"],
    "errors": ["UsageError", "RunError"],
    "progress": ["Progress"],
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `minillm --help` does not wait for JAX."""
    if name not in _MODULES:
        raise AttributeError(f"module 'minillm' has no attribute {name!r}")
    return getattr(import_module(f"minillm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
