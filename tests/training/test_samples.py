"""Names, sums and molecules: a sample is trained, prompted and scored in the same way."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from helpers import BYTES, PROSE, flags, next_logprobs, random_checkpoint, random_model, write_rows

from minillm import (
    Checkpoint,
    Corpus,
    Greedy,
    TrainConfig,
    UsageError,
    compare,
    evaluate_task,
    export,
    generate,
    load,
    load_tokenizer,
    perplexity,
    save,
    train,
)
from minillm.storage import runs
from minillm.tokenization.foreign import with_words
from minillm.tokenization.tokenizer import WORDS_WITH_MARKS
from minillm.training.dataset import make_tokenizer

TOY = dict(layers=1, heads=2, width=32, batch_size=8, optimizer="adamw", learning_rate=0.02)
NAMES = [a + b + c + "s" for a in "bdkms" for b in ("a", "el", "io") for c in ("na", "ri", "to", "vu")]
PAIRS = [{"prompt": f"{n}{kind}=", "completion": kind.upper() * 2} for n in range(10, 70) for kind in "xy"]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    (folder / "names.txt").write_text("\n".join(NAMES) + "\n\n")
    train(TrainConfig(data=folder / "names.txt", lines=True, out=folder / "run", steps=150, context=32, **TOY))
    return folder


def test_a_prompt_begins_a_sample_and_thousands_come_one_a_line(cli, names):
    assert load(names / "run").tokenizer.vocab_size == 257
    (names / "prompts.txt").write_bytes(b"\xef\xbb\xbfs\r\n\r\nk\r\n")
    lines = cli("generate", names / "run", "--prompts", names / "prompts.txt", "--samples", 50, "--seed", 0).out.split(
        "\n"
    )
    first_letters = [line[:1] for line in lines]
    assert first_letters[:50] + first_letters[100:] == [*"s" * 50, *"k" * 50, ""]
    assert len(set(first_letters[50:100])) > 3 and sum(x in NAMES for x in lines) > 120  # a blank line is a prompt


def test_a_samples_end_is_scored_so_a_broken_one_loses(cli, names):
    checkpoint, ids = load(names / "run"), [256, *b"kanas", 256]
    whole, broken, open_ended = (
        perplexity(checkpoint, x, end_token=y) for x, y in [("kanas", None), ("ka", None), ("ka", False)]
    )
    expected = -sum(next_logprobs(checkpoint.model, ids[:n])[ids[n]] for n in range(1, 7))
    assert (whole.tokens, whole.end_token, 6 * whole.loss) == (6, True, pytest.approx(expected, rel=1e-4))
    assert 2 * open_ended.loss < 6 * whole.loss < 3 * broken.loss and whole.word_perplexity is None
    as_one = cli("eval", names / "run", "--data", names / "names.txt", "--no-end-token")
    assert "add --lines" in as_one.err and "end token" not in as_one.out
    each = cli("eval", names / "run", "--data", names / "names.txt", "--lines", "--json").json
    assert each["tokens"] == sum(len(name) + 1 for name in NAMES)
    assert (
        "not to files of rows"
        in cli("eval", "x", "--data", write_rows(names / "a.jsonl", PAIRS), "--lines", status=2).err
    )


def test_compare_scores_ends_only_if_all_its_models_know_them(names, tmp_path):
    save(random_checkpoint(layers=1), tmp_path / "other")
    for models, ends in ([names / "run"], True), ([names / "run", tmp_path / "other"], False):
        assert {entry.result.end_token for entry in compare(models, names / "names.txt", lines=True).models} == {ends}


def test_an_export_starts_its_prompts_too(names, tmp_path):
    export(load(names / "run"), tmp_path / "hf")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "hf/tokenizer.json")).encode("k").ids == [256, 107]
    assert perplexity(load(tmp_path / "hf"), "kanas").loss == pytest.approx(
        perplexity(load(names / "run"), "kanas").loss
    )


def test_pairs_log_their_exact_answers_and_a_task_takes_them(cli, tmp_path):
    data, kept = write_rows(tmp_path / "a.jsonl", PAIRS), []

    def watch(checkpoint):
        kept.append(checkpoint)
        return {"seen": np.int32(checkpoint.step), "sample": "text", "nothing": float("nan")}

    config = TrainConfig(data=data, out=tmp_path / "run", steps=60, eval_every=6, **TOY)
    result = train(config, on_validation=watch)
    rows = [row for row in runs.read_metrics(config.out) if "val_loss" in row]
    assert [(row["seen"], row["sample"], row["nothing"]) for row in rows] == [
        (n, "text", None) for n in range(6, 61, 6)
    ]
    assert rows[0]["val_exact"] < 1 == rows[-1]["val_exact"] == result.val_exact
    assert rows[0]["train_exact"] < 1 == rows[-1]["train_exact"]
    prompts = [pair["prompt"] for pair in PAIRS]
    for checkpoint in kept[0], kept[-1]:  # the first has outlived its step
        answers = generate(checkpoint, prompts, strategy=Greedy(), max_new_tokens=3)
        right = [(x.text, x.finish) == (pair["completion"], "end") for x, pair in zip(answers, PAIRS, strict=True)]
        assert evaluate_task(checkpoint, data).accuracy == np.mean(right)
    renamed = [{"context": pair["prompt"], "continuation": pair["completion"]} for pair in PAIRS]
    assert evaluate_task(load(config.out), renamed).accuracy == 1
    assert evaluate_task(kept[-1], renamed, prompt_field="context", text_field="continuation").accuracy == 1
    assert evaluate_task(kept[-1], [{"prompt": "11x=", "completion": "X"}]).accuracy == 0  # it does not end there

    report = cli("train", *flags(data=data, out=config.out, steps=60, **TOY)).out
    assert "Exact match with greedy decoding: 100.0%" in report and "Word perplexity" not in report
    assert re.search(
        r"answer:  '(XX|YY)'\nA correct answer:    '\1'\n\nNext: .* --prompt \d\d[xy]= --greedy\n$", report
    )
    assert result.example["prompt"] not in (config.out / runs.RESULT).read_text()
    cli("plot", "runs", config.out, "--out", tmp_path / "a.svg")
    assert "val_exact" in (tmp_path / "a.svg").read_text()
    with pytest.raises(UsageError, match="'val_loss' needs another name"):
        train(replace(config, out=tmp_path / "b"), on_validation=lambda _: {"val_loss": 0})


@pytest.mark.parametrize(("context", "ending", "tokens"), [("说：", "鱼", 3), ("It is", "x", 2), ("A:", "鱼", 3)])
def test_a_script_without_spaces_gets_none(context, ending, tokens):
    checkpoint, scores = random_checkpoint(), []
    evaluate_task(checkpoint, [{"context": context, "continuation": ending}], on_example=scores.append)
    ids = [*context.encode(), *(" " + ending).encode()[-tokens:]]
    expected = sum(next_logprobs(checkpoint.model, ids[:n])[ids[n]] for n in range(len(ids) - tokens, len(ids)))
    assert scores[0].logprobs == [pytest.approx(expected, rel=1e-4)]


def test_a_vocabulary_of_ones_own_trains_opens_and_exports(cli, tmp_path):
    atoms = ["C", "Cl", "Br", "(", ")"]
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel({atom: id for id, atom in enumerate(atoms)}, "<unk>"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("Cl|Br|."), "isolated")
    own.decoder = tokenizers.decoders.Fuse()
    own.save(str(tmp_path / "atoms.json"))
    rng = random.Random(0)
    (tmp_path / "a.smi").write_text("".join("".join(rng.choices(atoms, k=6)) + "\n" for _ in range(60)))
    command = "train", *flags(data=tmp_path / "a.smi", steps=2, context=16, **TOY), "--lines", "--tokenizer"
    report = cli(*command, tmp_path / "atoms.json", "--out", tmp_path / "run").out
    assert "Samples:" in report and report.endswith("--samples 20\n")
    cli("export", tmp_path / "run", "--out", tmp_path / "hf")
    for model in "run", "hf":
        assert load(tmp_path / model).tokenizer.encode_prompt("ClC") == [5, 1, 0]
    assert "already finished" in cli(*command, tmp_path / "run", "--out", tmp_path / "run").err  # the same, by content
    assert (
        json.loads(cli("params", "--tokenizer", tmp_path / "hf", "--json").out)["groups"]["token embedding"] == 6 * 128
    )
    assert "--tokenizer takes" in cli(*command, tmp_path / "absent.json", status=2).err


def test_marks_count_as_letters_where_a_text_has_them(tmp_path):
    words = ["किताब", "पानी", "चिड़िया", "दुकान"]
    text = " ".join(random.Random(0).choices(words, k=300))
    tokenizer = make_tokenizer("bpe:400", Corpus.from_texts(text), None, None)
    assert len(tokenizer.encode(text)) < 303 and tokenizer.identity != with_words(BYTES, WORDS_WITH_MARKS).identity
    assert type(make_tokenizer("bpe:300", Corpus.from_texts(PROSE + "e\u0301"), None, None)) is type(BYTES)
    checkpoint = Checkpoint(random_model(vocab_size=tokenizer.vocab_size, layers=1), tokenizer)
    export(checkpoint, tmp_path / "hf")
    assert load_tokenizer(tmp_path / "hf").encode(text) == tokenizer.encode(text)
    with pytest.raises(UsageError, match="GGUF export supports only tokenizers like"):
        export(checkpoint, tmp_path / "a.gguf")
