"""Live comparisons with transformers, and known answers from OpenAI's weights."""

import json
import random
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import BYTES, LLAMA, PROSE, SENTENCES, finish, random_checkpoint, random_model, spawn

from minillm import (
    Attention,
    Beam,
    Checkpoint,
    Corpus,
    Greedy,
    Sample,
    UsageError,
    count_parameters,
    export,
    generate,
    load,
    load_tokenizer,
    perplexity,
)
from minillm.core.parameters import params_of
from minillm.core.sampling import apply_filters
from minillm.generation.generate import decoding_config
from minillm.generation.options import Options
from minillm.tokenization.tokenizer import Tokenizer, train_bpe
from minillm.training.dataset import make_tokenizer

pytestmark = pytest.mark.compare
KNOWN = json.loads((Path(__file__).parents[1] / "fixtures" / "gpt2-completions.json").read_text())
DISTIL = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
MIXED = "In 1492,  3.14159 x²\n\ndef f(x):\n    return x**2  # Привет, 你好, مرحبا 🙂<|im_end|>"
TEXT = "It's 2024:  naïve 🙂 text,\n\n\twith the cat.<|endoftext|> More"


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def distil(hf):
    return load(DISTIL), hf.AutoModelForCausalLM.from_pretrained(DISTIL)


def tensor(values):
    import torch

    return torch.tensor(values)


def assert_same_completion(ours, theirs, prompt, width, penalty, limit, **penalties):
    ids, end = ours.tokenizer.encode(prompt), ours.tokenizer.end_of_text
    strategy = Beam(width=width, length_penalty=penalty) if width > 1 else Greedy()
    [result] = generate(ours, prompt, strategy=strategy, max_new_tokens=limit, **penalties)
    options = dict(num_beams=width, length_penalty=penalty) if width > 1 else {}
    options |= dict(
        no_repeat_ngram_size=penalties["no_repeat_ngram"], repetition_penalty=penalties["repetition_penalty"]
    )
    mask = tensor([[1] * len(ids)])
    expected = theirs.generate(tensor([ids]), attention_mask=mask, max_new_tokens=limit, pad_token_id=end, **options)
    assert result.tokens + [end] * (result.finish == "end") == expected[0, len(ids) :].tolist()
    return result.finish


@pytest.mark.parametrize("case", KNOWN, ids=lambda case: " ".join(case["flags"]))
def test_known_completions(cli, case):
    result = cli("generate", case["model"], "--prompt", case["prompt"], *case["flags"], "--json").json
    assert result["completions"][0]["tokens"] == case["tokens"]


def test_gpt2s_tokenizer_works_offline_once_cached(hf):
    assert Tokenizer.gpt2().encode(TEXT) == hf.AutoTokenizer.from_pretrained(DISTIL).encode(TEXT)
    load(DISTIL)
    out, _ = finish(spawn("tokenize", "przepytonowany", "--tokenizer", DISTIL, "--json", HF_HUB_OFFLINE="1"))
    assert json.loads(out)["tokens"] == [1050, 89, 538, 31616, 322, 1092]


def test_logits_loss_and_gradients(distil):
    ours, theirs = distil
    ids = np.array([ours.tokenizer.encode(TEXT)])
    output = theirs(tensor(ids), labels=tensor(ids))
    output.loss.backward()

    def loss(model):
        logits = model(ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean(), logits

    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(ours.model)
    np.testing.assert_allclose(logits, output.logits.detach(), atol=1e-3)
    assert perplexity(ours, TEXT, start_token=False, batch_size=1).loss == pytest.approx(output.loss.item(), abs=1e-4)
    for name, grad in params_of(grads).items():
        expected = theirs.transformer.get_parameter(name).grad.numpy()
        assert np.linalg.norm(grad - expected) < 1e-3 * np.linalg.norm(expected), name


def test_random_requests_on_real_weights(distil):
    rng, finishes = random.Random(0), []
    prompts = [
        "Thanks for reading!",
        "All rights reserved",
        "Follow us on Twitter",
        "In 1492,",
        "def f(x):",
        *SENTENCES,
    ]
    for _ in range(24):
        width, ngram = rng.choice([(1, 0), (1, 3), (4, 0), (3, 2)])
        settings = dict(penalty=rng.choice([0.0, 0.6, 1.0, 2.0]), limit=rng.randint(4, 20), no_repeat_ngram=ngram)
        settings["repetition_penalty"] = rng.choice([0.9, 1.3])
        finishes.append((width > 1, assert_same_completion(*distil, rng.choice(prompts), width, **settings)))
    assert {(True, "end"), (True, "length"), (False, "length")} <= set(finishes)


def test_random_beams_that_often_end_early(hf, tmp_path):
    rng, finishes = random.Random(1), []
    ours = random_checkpoint(positions="learned", untied=True, seed=7)
    ours = Checkpoint(jax.tree.map(np.array, ours.model), BYTES)
    weights = params_of(ours.model)
    weights["lm_head.weight"][256] = 0.9 * weights["ln_f.bias"] / np.square(weights["ln_f.bias"]).sum() * 2.5
    export(ours, tmp_path)
    ours, theirs = load(tmp_path), hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    for _ in range(60):
        prompt, settings = (
            PROSE[rng.randrange(99) :][: rng.randint(1, 9)],
            dict(no_repeat_ngram=2, repetition_penalty=1.2),
        )
        penalty, limit = rng.choice([-0.5, 0.0, 0.7, 1.0, 2.0]), rng.randint(1, 16)
        finishes.append(assert_same_completion(ours, theirs, prompt, rng.choice([2, 5]), penalty, limit, **settings))
    assert min(finishes.count("end"), finishes.count("length")) >= 10


def test_filters_keep_what_transformers_keeps(hf):
    gpt2 = Checkpoint(random_model(vocab_size=50257), BYTES)
    rng = np.random.default_rng(0)
    for _ in range(12):
        logits = np.float32(3 * rng.standard_normal((2, 50257)))
        sample = Sample(
            temperature=rng.uniform(0.5, 1.5), top_k=int(rng.integers(50, 999)), top_p=rng.uniform(), min_p=0.02
        )
        warpers = hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper
        expected = tensor(logits)
        for warper, value in zip(warpers, vars(sample).values(), strict=True):
            expected = warper(value)(None, expected)
        np.testing.assert_array_equal(
            np.isinf(jax.jit(apply_filters)(decoding_config(gpt2, Options(sample)), logits)),
            expected.isinf(),
        )


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("bytes", dict(positions="sinusoidal")),
        ("bpe", dict(positions="sinusoidal", untied=True, kv_heads=1, mlp_width=24)),
        ("gpt2", dict(positions="learned")),
        ("bpe", dict(positions="rope", rope_base=50.0)),
        ("bytes", dict(positions="rope", untied=True, kv_heads=1)),
        ("bpe", LLAMA),
        ("bytes", LLAMA | dict(untied=True)),
    ],
)
def test_transformers_opens_an_export_and_we_open_what_it_saves(hf, tmp_path, name, shape):
    tokenizer = Tokenizer.named(name) or train_bpe([PROSE, TEXT], 340)
    model = random_model(**shape, vocab_size=tokenizer.vocab_size, context=128)
    export(Checkpoint(model, tokenizer), tmp_path / "ours")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    their_tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert their_tokenizer.encode(TEXT + PROSE) == tokenizer.encode(TEXT + PROSE)
    ids = tensor([their_tokenizer.encode(TEXT)])
    expected = theirs(ids, labels=ids).loss.item()
    assert perplexity(Checkpoint(model, tokenizer), TEXT, start_token=False).loss == pytest.approx(expected, abs=1e-4)

    theirs.half().save_pretrained(tmp_path / "theirs", max_shard_size="10KB")
    their_tokenizer.save_pretrained(tmp_path / "theirs")
    assert perplexity(load(tmp_path / "theirs"), TEXT, start_token=False).loss == pytest.approx(expected, abs=1e-2)
    their_tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    their_tokenizer.save_pretrained(tmp_path / "theirs")
    theirs.resize_token_embeddings(len(their_tokenizer))
    theirs.save_pretrained(tmp_path / "theirs")
    assert load(tmp_path / "theirs").tokenizer.encode("a[PAD]" + TEXT) == their_tokenizer.encode("a[PAD]" + TEXT)


@pytest.mark.parametrize("name", [SMOL, SMOL + "-Instruct"])
def test_smollm2_scores_and_decodes_as_in_transformers(hf, name, tmp_path):
    ours, theirs = load(name), hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    assert count_parameters(ours.model).total == 134_515_008
    ids = hf.PreTrainedTokenizerFast.from_pretrained(name).encode(MIXED)
    assert ours.tokenizer.encode(MIXED) == ids and ours.tokenizer.decode(ids) == MIXED
    expected = theirs(tensor([ids]), labels=tensor([ids])).loss.item()
    assert perplexity(ours, MIXED, start_token=False).loss == pytest.approx(expected, abs=3e-4)
    plainly = dict(no_repeat_ngram=0, repetition_penalty=1.0)
    if name == SMOL:
        for width in 1, 3:
            assert_same_completion(ours, theirs, "def f(x): return 1024 + Привет 你好", width, 1.0, 12, **plainly)
    else:
        question = "<|im_start|>user\nThanks, bye!<|im_end|>\n<|im_start|>assistant\nYou are welcome. Have a nice"
        assert assert_same_completion(ours, theirs, question, 1, 1.0, 60, **plainly) == "end"
        export(ours, tmp_path)
        assert hf.AutoTokenizer.from_pretrained(tmp_path).encode(MIXED) == ids
        assert (
            load_tokenizer(tmp_path).settings
            == ours.tokenizer.settings
            == dict(start=1, ends=[2], starts_prompts=False)
        )


@pytest.mark.compare
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_an_edit_that_changes_nothing_opens_a_real_model_and_a_faint_one_does_not(monkeypatch, name):
    monkeypatch.setattr(Attention, "score_mod", lambda self, scores, q_idx, kv_idx: scores)
    assert load(name)
    monkeypatch.setattr(Attention, "score_mod", lambda self, scores, q_idx, kv_idx: scores + 1e-4 * (kv_idx - q_idx))
    with pytest.raises(UsageError, match="different code"):
        load(name)


def test_gpt2s_word_surprisals_are_those_of_transformers():
    import torch
    import transformers

    name, words = "openai-community/gpt2", []
    texts = [
        "The horse raced past the barn fell.",
        "The naïve café owner didn’t  mind.",
        "So good 🙂🙂 and\nyet, 👩‍🔬!",
    ]
    perplexity(load(name), texts, on_word=words.append)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(name), []
    for text in texts:
        encoded = tokenizer(text, return_offsets_mapping=True)
        ids = torch.tensor([tokenizer.bos_token_id, *encoded.input_ids])
        nats = torch.nn.functional.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:], reduction="none").tolist()
        for word in re.finditer(r"\s*\S+", text):
            inside = [word.start() < end <= word.end() for _, end in encoded.offset_mapping]
            expected.append((word[0].strip(), pytest.approx(np.dot(nats, inside) / np.log(2), abs=2e-3)))
    assert [(word.word, word.surprisal) for word in words] == expected


def test_a_symbols_model_gets_its_separator_and_generates_from_the_tokenizers_output(tmp_path):
    import transformers

    corpus = Corpus.from_rows([{"prompt": x, "completion": "aː t ə"} for x in ("één", "twee", "drie")])
    tokenizer = make_tokenizer("symbols", corpus, None, None)
    checkpoint = Checkpoint(random_model(vocab_size=tokenizer.vocab_size), tokenizer)
    export(checkpoint, tmp_path / "hf")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("e\u0301e\u0301n", return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == tokenizer.encode_prompt("één") and "token_type_ids" not in inputs
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    theirs = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, 4:].tolist()
    [ours] = generate(checkpoint, "één", strategy=Greedy(), max_new_tokens=5)
    assert ours.tokens and ours.tokens == theirs[: len(ours.tokens)]
