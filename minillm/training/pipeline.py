"""The data pipeline of a run: splitting its text, tokenizing it, and cutting the tokens into batches."""

from pathlib import Path

from minillm.checkpoint import Checkpoint
from minillm.data.batches import Batches
from minillm.data.corpus import CorpusStats
from minillm.data.example_batches import ExampleBatches
from minillm.data.hold_out import HOLD_OUT
from minillm.data.store import TokenStore
from minillm.legacy.splits import OlderTexts, split_of_older_base
from minillm.storage import runs
from minillm.system.progress import Reporter
from minillm.tokenization.tokenizer import Tokenizer
from minillm.training import minutes
from minillm.training.config import TrainConfig
from minillm.training.data_defaults import data_defaults
from minillm.training.presets import with_defaults
from minillm.training.validation_split import Texts, TrainValSplit


class Pipeline:
    """The choices that depend on the data. A run that an earlier release began uses a subclass from legacy/."""

    first_format = runs.FORMAT  # the checkpoint format in which the run began
    doubles_start = False  # see `TokenStore`

    def __init__(self, asked: TrainConfig, texts: Texts, base: Checkpoint | None):
        self.asked, self.texts, self.base = asked, texts, base
        self.hold_out = minutes.hold_out(asked) if asked.minutes else with_defaults(asked).hold_out
        self.defaults = data_defaults(asked, texts.kind, base.model.config.context if base else None)
        self.whole_lines, self.by_exact_match = texts.kind.has_whole_lines, texts.kind.has_short_pairs

    def split(self, tail: int | None, checkpoint: Path | None) -> TrainValSplit:
        """Return the validation split. A stored run passes its `tail`, and its `checkpoint` if --init is lost."""
        if not tail:
            return self.split_by_content(checkpoint)
        most = self.hold_out or HOLD_OUT
        return OlderTexts(self.asked).with_a_tail(min(most, tail) if self.asked.init else most)

    def split_by_content(self, checkpoint: Path | None) -> TrainValSplit:
        if checkpoint:
            return self.texts.split_as(checkpoint)
        older = split_of_older_base(self.asked, self.texts, self.base, self.hold_out)
        return older or self.texts.split(self.hold_out, self.base, self.asked.drafts_only)

    def tokenize(self, split: TrainValSplit, tokenizer: Tokenizer, progress: Reporter) -> tuple[TokenStore, TokenStore]:
        """Return the token stores of the training text and of the validation text."""
        store = TokenStore.cached(split.train, tokenizer, progress, self.whole_lines, self.doubles_start)
        return store, TokenStore.cached(split.val, tokenizer, progress, False, self.doubles_start)

    def batch_class(self, store: TokenStore, stats: CorpusStats) -> type[Batches]:
        return ExampleBatches if self.whole_lines or store.has_loss_mask else Batches
