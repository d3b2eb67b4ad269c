"""minillm's whole public API. Every other name is private, and may change."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # for editors and type checkers; the tests hold this equal to the table below
    from minillm.decoding.chat import chat
    from minillm.decoding.generation import Completion, generate, stream
    from minillm.decoding.prediction import Candidate, Prediction, Tokenization, predict, tokenize
    from minillm.decoding.strategies import Beam, Greedy, Sample
    from minillm.errors import RunError, UsageError
    from minillm.evaluation.comparison import Comparison, compare
    from minillm.evaluation.perplexity import DocumentScore, Evaluation, TokenScore, perplexity
    from minillm.evaluation.tasks import ExampleScore, Score, TaskResult, evaluate_task, score
    from minillm.training.objectives import Drafts
    from minillm.model.config import FutureConfig, ModelConfig
    from minillm.model.gpt import GPT, MLP, Activations, Attention, Block
    from minillm.model.weights import ParameterCount, count_parameters
    from minillm.storage.checkpoint import Checkpoint, intervene
    from minillm.storage.sources import export, load, load_tokenizer, save
    from minillm.system.progress import Progress
    from minillm.text.corpus import Corpus
    from minillm.training.config import TrainConfig
    from minillm.training.train import TrainResult, train
else:
    _PUBLIC = {
        "storage.checkpoint": ["Checkpoint", "intervene"],
        "evaluation.comparison": ["Comparison", "compare"],
        "decoding.chat": ["chat"],
        "decoding.generation": ["Completion", "generate", "stream"],
        "decoding.strategies": ["Beam", "Greedy", "Sample"],
        "errors": ["RunError", "UsageError"],
        "evaluation.perplexity": ["DocumentScore", "Evaluation", "TokenScore", "perplexity"],
        "evaluation.tasks": ["ExampleScore", "Score", "TaskResult", "evaluate_task", "score"],
        "decoding.prediction": ["Candidate", "Prediction", "Tokenization", "predict", "tokenize"],
        "model.config": ["FutureConfig", "ModelConfig"],
        "model.weights": ["ParameterCount", "count_parameters"],
        "model.gpt": ["GPT", "MLP", "Activations", "Attention", "Block"],
        "system.progress": ["Progress"],
        "storage.sources": ["export", "load", "load_tokenizer", "save"],
        "text.corpus": ["Corpus"],
        "training.config": ["TrainConfig"],
        "training.objectives": ["Drafts"],
        "training.train": ["TrainResult", "train"],
    }
    _MODULES = {name: module for module, names in _PUBLIC.items() for name in names}

    def __getattr__(name: str) -> object:
        """Import on first use, so that `minillm --help` does not wait for JAX."""
        if name not in _MODULES:
            raise AttributeError(f"module 'minillm' has no attribute {name!r}")
        return getattr(import_module(f"minillm.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


# fmt: off
__all__ = [
    "Checkpoint", "Comparison", "compare", "Completion", "generate", "stream", "Beam", "Greedy", "Sample", "RunError",
    "UsageError", "DocumentScore", "Evaluation", "TokenScore", "perplexity", "ExampleScore", "Score", "TaskResult",
    "evaluate_task", "score", "Candidate", "Prediction", "Tokenization", "predict", "tokenize", "Attention",
    "FutureConfig", "ModelConfig", "ParameterCount", "count_parameters", "GPT", "Activations", "MLP", "Block",
    "Progress", "export", "load", "load_tokenizer", "save", "Corpus", "TrainConfig", "Drafts", "TrainResult", "train",
    "intervene", "chat",
]
# fmt: on
