"""The data pipeline of a run that began in checkpoint formats 1 to 5. Such a run resumes exactly as it began."""

from pathlib import Path

from minillm.checkpoint import Checkpoint
from minillm.data.batches import Batches
from minillm.data.corpus import CorpusStats
from minillm.data.store import TokenStore
from minillm.legacy.batches import PackedBatches, PairBatches
from minillm.legacy.splits import OlderTexts
from minillm.training.config import TrainConfig
from minillm.training.pipeline import Pipeline
from minillm.training.validation_split import Texts, TrainValSplit


class OlderPipeline(Pipeline):
    def __init__(self, asked: TrainConfig, texts: Texts, base: Checkpoint | None, first_format: int):
        super().__init__(asked, texts, base)
        self.first_format, self.doubles_start = first_format, first_format < 5
        self.whole_lines = self.by_exact_match = False
        uses_bytes = texts.text.stats.are_short and not (asked.init or str(asked.preset).startswith("gpt2"))
        self.defaults = {"tokenizer": "bytes"} if uses_bytes else {}

    def split_by_content(self, checkpoint: Path | None) -> TrainValSplit:
        texts = OlderTexts(self.asked)
        return (
            texts.split_as(checkpoint) if checkpoint else texts.split(self.hold_out, self.base, self.asked.drafts_only)
        )

    def batch_class(self, store: TokenStore, stats: CorpusStats) -> type[Batches]:
        if store.has_loss_mask:
            return PairBatches
        return PackedBatches if store.tokenizer.samples and stats.are_samples and stats.are_short else Batches


def pipeline_of_format(current: Pipeline, first_format: int) -> Pipeline:
    """Return the pipeline of a stored run that began in this format."""
    return current if first_format > 5 else OlderPipeline(current.asked, current.texts, current.base, first_format)
