"""The text, tokenizer and tokens that a config asks for."""

from minillm.errors import require
from minillm.progress import Reporter, log
from minillm.text.bpe import train_bpe
from minillm.text.corpus import Corpus
from minillm.text.store import TokenStore
from minillm.text.tokenizer import Tokenizer
from minillm.training.config import TrainConfig, vocab_size


def open_corpora(config: TrainConfig) -> tuple[Corpus, Corpus]:
    """Training and validation text."""
    groups = [config.data, config.val_data]
    text, val_text = Corpus.from_groups(groups, config.text_field, config.encoding)
    text = text if config.data else Corpus.embedded()
    if not config.val_data:
        return text.split()
    if shared := text.files & val_text.files:
        log.warning(f"{min(shared)} is in both --data and --val-data, so validation will flatter the model.")
    return text, val_text


def make_tokenizer(name: str, text: Corpus) -> Tokenizer:
    if fixed := Tokenizer.named(name):
        return fixed
    tokenizer = train_bpe(text.sample(), vocab_size(name))
    if tokenizer.vocab_size < vocab_size(name):
        log.info(f"The text is too short for {name}, so the vocabulary has {tokenizer.vocab_size} tokens.")
    return tokenizer


def training_tokens(text: Corpus, tokenizer: Tokenizer, context: int, progress: Reporter) -> TokenStore:
    store = TokenStore.cached(text, tokenizer, progress)
    require(
        len(store) > context,
        f"Too little text: {text.name} has {len(store) - 1} tokens, fewer than the context of {context}. "
        "Give more text, or lower --context.",
    )
    return store
