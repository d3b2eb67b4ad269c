"""Other models' tokenizers, and their start and end tokens."""

import json

import pytest
import tokenizers
from helpers import PROSE, edit_json, flags, next_logprobs, random_model
from hypothesis import given
from hypothesis import strategies as st

from minillm import Checkpoint, Corpus, Greedy, UsageError, export, generate, load, load_tokenizer, perplexity, stream
from minillm.storage.huggingface_tokenizer import definition_of
from minillm.system.progress import quiet
from minillm.text import corpus
from minillm.text.foreign import ForeignTokenizer
from minillm.text.store import TokenStore
from minillm.text.tokenizer import train_bpe

OURS = train_bpe([PROSE, "12 12 12 \n\n\n"], 298)
START, END = 298, 299


def library(digits=False, prefix=False):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition_of(OURS)))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    steps = [tokenizers.pre_tokenizers.Digits(True)] * digits + [
        tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    ]
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    return tokenizer


@pytest.fixture
def folder(tmp_path):
    export(Checkpoint(random_model(vocab_size=300, positions="learned", layers=1), OURS), tmp_path / "hf")
    library().save(str(tmp_path / "hf/tokenizer.json"))
    return tmp_path / "hf"


@pytest.mark.parametrize("options", [dict(digits=True), dict(prefix=True)], ids=str)
@given(
    st.lists(st.sampled_from([*" \n\t12é.", "the", " cat", "</s>"]), min_size=1, max_size=30).map("".join),
    st.integers(1, 9),
)
def test_a_corpus_in_pieces_has_the_librarys_tokens(options, text, block):
    theirs = library(**options)
    ours = ForeignTokenizer(json.loads(theirs.to_str()), START, [END], False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "BLOCK", block)
        with TokenStore.temporary(Corpus.from_texts([text, "a"]), ours, quiet) as store:
            first, _ = store.documents()
            assert store.tokens(0, first.end + 2).tolist() == [START, *theirs.encode(text).ids, END, START]
    assert first.bytes == len(text.replace("</s>", "").encode())
    assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text).ids, skip_special_tokens=False)


def test_a_models_own_start_and_end_tokens_are_honoured_and_kept(cli, folder, prose, tmp_path):
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, add_prefix_space=True, bos_token="<s>")
    ids = [START, *OURS.encode(" the cat")]
    likeliest = int(next_logprobs(load(folder).model, ids).argmax())
    assert generate(load(folder), "the cat", strategy=Greedy(), max_new_tokens=1)[0].tokens == [likeliest]
    edit_json(folder / "config.json", eos_token_id=[END, likeliest])
    assert list(stream(load(folder), "the cat", strategy=Greedy())) == []
    expected = -sum(next_logprobs(load(folder).model, ids[:n])[ids[n]] for n in range(1, len(ids)))
    assert perplexity(load(folder), "the cat").loss * (len(ids) - 1) == pytest.approx(expected, abs=1e-4)

    cli("train", *flags(init=folder, data=prose, steps=1, out=tmp_path / "run"))
    cli("export", tmp_path / "run", "--out", tmp_path / "again")
    for source in tmp_path / "run", tmp_path / "again":
        kept = load_tokenizer(source)
        assert (kept.encode_prompt("the cat"), kept.ends) == (ids, (END, likeliest))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer.json", dict(normalizer={"type": "Lowercase"}), "normalizer .Lowercase"),
        ("tokenizer.json", dict(pre_tokenizer={"type": "Metaspace"}), "Metaspace"),
        ("tokenizer_config.json", dict(add_eos_token=True), "add_eos_token"),
    ],
)
def test_a_tokenizer_that_would_give_wrong_figures_is_refused(folder, file, change, message):
    edit_json(folder / file, **change)
    with pytest.raises(UsageError, match=message):
        load(folder)


def test_a_character_that_the_vocabulary_lacks_is_refused_and_not_dropped():
    definition = json.loads(library().to_str())
    definition["model"]["vocab"]["zz"] = definition["model"]["vocab"].pop("~")
    with pytest.raises(UsageError, match="cannot spell U.007E"):
        ForeignTokenizer(definition, START, [END], False).encode("a ~ b")


def test_a_start_token_that_is_typed_is_not_doubled():
    tokenizer = ForeignTokenizer(json.loads(library().to_str()), START, [END], True)
    assert tokenizer.encode_prompt("<s>a") == tokenizer.encode_prompt("a") == [START, 97]
