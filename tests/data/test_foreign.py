"""Other models' tokenizers, and their start and end tokens."""

import json

import gguf
import pytest
from helpers import LLAMA, OURS, PROSE, edit_json, family, flags, foreign, library, next_logprobs, random_model
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from minillm import (
    Checkpoint,
    Corpus,
    Greedy,
    UsageError,
    export,
    generate,
    load,
    load_tokenizer,
    perplexity,
    save,
    stream,
)
from minillm.data import corpus
from minillm.data.store import TokenStore
from minillm.system.progress import quiet
from minillm.tokenization.foreign import ForeignTokenizer, definition_of

START, END = 298, 299


@pytest.fixture
def folder(tmp_path):
    export(Checkpoint(random_model(vocab_size=300, positions="learned", layers=1), OURS), tmp_path / "hf")
    library().save(str(tmp_path / "hf/tokenizer.json"))
    library().model.save(str(tmp_path / "hf"))  # vocab.json and merges.txt, as older models have
    return tmp_path / "hf"


@pytest.mark.parametrize("name", ["digits", "prefix", "llama 2", "metaspace", "unigram"])
@given(
    st.lists(st.sampled_from([*" \n\t12é.", "the", " cat", "</s>"]), min_size=1, max_size=30).map("".join),
    st.integers(1, 9),
)
def test_a_corpus_in_pieces_has_the_librarys_tokens(name, text, block):
    if name == "unigram":  # a run of unknown characters is one token
        text = text.replace("\n", " ").replace("\t", " ")
    ours, ids = foreign(name), family(name).encode(text, add_special_tokens=False).ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "BLOCK", block)
        with TokenStore.temporary(Corpus.from_texts([text, "a"]), ours, quiet) as store:
            first, _ = store.documents()
            assert store.tokens(0, first.end + 2).tolist() == [ours.start, *ids, ours.end_of_text, ours.start]
    assert first.bytes == len(text.replace("</s>", "").encode())
    anchor = ours.encode("a")  # the library strips the space that begins a text
    expected = family(name).decode(anchor + ids, skip_special_tokens=False)
    assert ours.decode(anchor + ids).lstrip() == expected.lstrip()


def test_a_token_that_spans_a_line_break_is_not_cut(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK", 30)
    assert b".\n" in foreign("llama 3").pieces
    with TokenStore.temporary(Corpus.from_texts([PROSE]), foreign("llama 3"), quiet) as store:
        assert store.tokens(0, len(store)).tolist() == family("llama 3").encode(PROSE).ids


@pytest.mark.slow
def test_a_models_own_start_and_end_tokens_are_honoured_and_kept(cli, folder, prose, tmp_path):
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, add_prefix_space=True, bos_token="<s>")
    assert not load_tokenizer(folder).starts_prompts  # as in transformers, tokenizer.json decides where there is one
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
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


def test_a_tokenizer_that_is_not_one_or_that_appends_a_token_is_refused(folder):
    theirs = library()
    theirs.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", END)])
    theirs.save(str(folder / "tokenizer.json"))
    with pytest.raises(UsageError, match="only one start token"):
        load(folder)
    edit_json(folder / "tokenizer.json", model={})
    with pytest.raises(UsageError, match="tokenizer cannot be read"):
        load(folder)


def test_a_character_that_the_vocabulary_lacks_is_refused_and_not_dropped():
    definition = json.loads(library().to_str())
    definition["model"]["vocab"]["zz"] = definition["model"]["vocab"].pop("~")
    with pytest.raises(UsageError, match="cannot encode U.007E"):
        ForeignTokenizer(definition, START, [END], False).encode("a ~ b")


def test_a_start_token_that_is_typed_is_not_doubled():
    tokenizer = ForeignTokenizer(json.loads(library().to_str()), START, [END], True)
    assert tokenizer.encode_prompt("<s>a") == tokenizer.encode_prompt("a") == [START, 97]


NAMING = {
    "role": ("tokenizer_config.json", {"eos_token": "<|im_end|>"}),
    "list": ("tokenizer_config.json", {"additional_special_tokens": ["<|im_end|>"]}),
    "own role": ("tokenizer_config.json", {"extra_special_tokens": {"turn_token": "<|im_end|>"}}),
    "by id": ("tokenizer_config.json", {"added_tokens_decoder": {"298": {"content": "<|im_end|>", "special": True}}}),
    "map": ("special_tokens_map.json", {"eos_token": {"content": "<|im_end|>", "lstrip": False}}),
}


def name_a_token(folder, how):
    (folder / "tokenizer.json").write_text(json.dumps(definition_of(OURS)))
    (folder / "special_tokens_map.json").write_text("{}")
    edit_json(folder / NAMING[how][0], **NAMING[how][1])


@pytest.mark.parametrize("how", NAMING)
def test_a_special_token_that_only_the_settings_name_is_one_token(folder, how):
    name_a_token(folder, how)
    assert load_tokenizer(folder).encode("a<|im_end|>") == [97, 298]


@pytest.mark.compare
@pytest.mark.parametrize("how", NAMING)
def test_transformers_reads_the_settings_alike(folder, how):
    from transformers import AutoTokenizer

    name_a_token(folder, how)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    expected = AutoTokenizer.from_pretrained(folder).encode("a<|im_end|>")
    assert load_tokenizer(folder).encode_prompt("a<|im_end|>") == expected


def test_the_pad_token_outlasts_saving_and_both_exports(folder, tmp_path):
    edit_json(folder / "tokenizer_config.json", pad_token="<s>")
    save(load(folder), tmp_path / "saved")
    for name in "again", "a.gguf":
        export(load(tmp_path / "saved"), tmp_path / name)
    assert json.loads((tmp_path / "again/tokenizer_config.json").read_text())["pad_token"] == "<s>"
    assert json.loads((tmp_path / "again/config.json").read_text())["pad_token_id"] == START
    assert gguf.GGUFReader(tmp_path / "a.gguf").get_field("tokenizer.ggml.padding_token_id").contents() == START


def test_positions_past_the_limit_are_cut_with_a_note(cli, tmp_path):
    export(Checkpoint(random_model(**LLAMA, vocab_size=300), OURS), tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=131072)
    assert "uses the first 65,536" in cli("params", tmp_path).err


@pytest.mark.compare
@pytest.mark.parametrize("name", ["llama 2", "metaspace", "llama 3"])
def test_a_tiny_llama_of_each_generation_scores_and_decodes_as_in_transformers(tmp_path, name):
    import torch
    import transformers as hf

    theirs = hf.PreTrainedTokenizerFast(tokenizer_object=family(name), bos_token="<s>", eos_token="</s>")
    shape = dict(hidden_size=32, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    shape |= dict(vocab_size=len(theirs), bos_token_id=theirs.bos_token_id, eos_token_id=theirs.eos_token_id)
    if name == "llama 3":
        rope = dict(factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
        shape |= dict(rope_parameters=rope | dict(rope_type="llama3", rope_theta=5e5), max_position_embeddings=131072)
    torch.manual_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(**shape, initializer_range=0.3)).save_pretrained(tmp_path / "theirs")
    theirs.save_pretrained(tmp_path / "theirs")
    save(load(tmp_path / "theirs"), tmp_path / "saved")
    export(ours := load(tmp_path / "saved"), tmp_path / "ours")
    text = "In 1492, the cat's 🙂 café.\n\n" + PROSE[:90]
    [result] = generate(ours, text, strategy=Greedy(), max_new_tokens=8)
    for folder in tmp_path / "theirs", tmp_path / "ours":
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        ids = hf.AutoTokenizer.from_pretrained(folder).encode(text, return_tensors="pt")
        assert ours.tokenizer.encode_prompt(text) == ids[0].tolist()
        assert perplexity(ours, text, window=256).loss == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
        expected = model.generate(ids, max_new_tokens=8)[0]
        assert expected[-8:].tolist() == result.tokens
