import gc
import itertools
import math
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import BYTES, FUTURE, LLAMA, POSITIONS, SENTENCES, next_logprobs, random_checkpoint, random_model
from hypothesis import given
from hypothesis import strategies as st

from minillm import Beam, Checkpoint, Greedy, RunError, Sample, UsageError, generate, load, predict, score, stream
from minillm.core import sampling
from minillm.core.decode import fill_caches
from minillm.generation import stop_texts
from minillm.generation.texts import TextSequence
from minillm.tokenization.tokenizer import Tokenizer

PROMPTS = ["", "a", "the cat sat"]
SHAPES = [dict(positions="sinusoidal"), dict(positions="learned"), LLAMA]


def toy(seed):
    """A model of the letters a, b and c, and end-of-text."""
    pieces = (b"a", b"b", b"c", b"")
    letters = SimpleNamespace(
        encode_prompt=lambda text: [ord(c) - 97 for c in text], pieces=pieces, ends=(3,), vocab_size=4, examples=False
    )
    return Checkpoint(random_model(seed, vocab_size=4, layers=1), letters)


def tokens_of(completions):
    return [completion.tokens for completion in completions]


@pytest.mark.parametrize("shape", SHAPES, ids=[*POSITIONS[1:], "llama"])
def test_a_cached_batch_equals_uncached_solo_runs_even_as_the_window_slides(shape):
    checkpoint, prompts = random_checkpoint(**shape, future=FUTURE), [*PROMPTS, "a long prompt " * 3]
    for result in generate(checkpoint, prompts, strategy=Greedy(), max_new_tokens=50):
        ids, start, total = list(result.prompt.encode()) or [256], 0, 0
        for token in result.tokens + [256] * (result.finish == "end"):
            while len(ids) - start > 32:
                start += 8
            logprobs = next_logprobs(checkpoint.model, ids[start:])
            assert token == logprobs.argmax()
            ids, total = [*ids, token], total + logprobs[token]
        assert result.logprob == pytest.approx(total, abs=1e-3)
        assert (len(result.tokens) == 50) == (result.finish == "length")


def test_text_stays_coherent_past_the_context(trained):
    [result] = generate(load(trained), "".join(SENTENCES), strategy=Greedy(), max_new_tokens=200)
    assert len(result.tokens) == 200
    assert {word for word in result.text.split()[:-1] if not word.isdigit()} <= set("".join(SENTENCES).split())


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty):
    checkpoint = toy(seed)

    def score(new):
        return sum(next_logprobs(checkpoint.model, [0, *new[:i]])[t] for i, t in enumerate(new)) / len(new) ** penalty

    endings = [(*body, 3)[:3] for size in range(4) for body in itertools.product(range(3), repeat=size)]
    best = max(endings, key=score)
    [result] = generate(checkpoint, "a", strategy=Beam(width=40, length_penalty=penalty), max_new_tokens=3)
    assert (result.tokens, result.finish) == ([t for t in best if t != 3], "end" if 3 in best else "length")


@pytest.mark.parametrize("shape", SHAPES, ids=[*POSITIONS[1:], "llama"])
def test_beams_in_a_batch_equal_solo_runs(shape):
    checkpoint = random_checkpoint(**shape, future=FUTURE)
    options = dict(strategy=Beam(width=3), no_repeat_ngram=2, repetition_penalty=1.2)
    for result in generate(checkpoint, PROMPTS, **options):
        assert tokens_of(generate(checkpoint, result.prompt, **options)) == [result.tokens]
        ids = BYTES.encode(result.prompt) or [256]
        new = result.tokens + [256] * (result.finish == "end")
        total = sum(next_logprobs(checkpoint.model, ids + new[:i])[t] for i, t in enumerate(new))
        assert result.logprob == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_stop_text_ends_a_hypothesis_and_not_only_the_winner(seed):
    checkpoint = toy(seed)

    def ended(new):
        text = "".join("abc."[token] for token in new)
        return min((text.index(end) + len(end) for end in ("ab", "c", ".") if end in text), default=4)

    def score(new):
        return sum(next_logprobs(checkpoint.model, [0, *new[:i]])[t] for i, t in enumerate(new))

    best = max({new[: ended(new)] for new in itertools.product(range(4), repeat=4)}, key=score)
    [result] = generate(checkpoint, "a", strategy=Beam(width=40, length_penalty=0), max_new_tokens=4, stop=["ab", "c"])
    assert result.tokens == [token for token in best if token != 3]


def test_a_seed_gives_the_same_samples_at_any_batch_size(monkeypatch):
    heard, options = [], dict(samples=7, seed=0, max_new_tokens=6)
    whole = generate(toy(1), ["a", "cb"], **options)
    monkeypatch.setattr("minillm.generation.texts.MAX_BATCH_SIZE", 4)
    assert tokens_of(generate(toy(1), ["a", "cb"], **options, progress=heard.append)) == tokens_of(whole)
    assert [result.prompt for result in whole] == ["a"] * 7 + ["cb"] * 7 and len({x.text for x in whole[:7]}) > 2
    assert [now.done for now in heard] == [0, 4, 8, 12, 14]
    with pytest.raises(UsageError, match="Remove --samples"):
        generate(toy(1), "a", samples=2, strategy=Greedy())


def test_an_edit_to_top_p_takes_effect_by_default(monkeypatch):
    checkpoint, options = random_checkpoint(layers=1), dict(seed=0, max_new_tokens=9)
    greedy = tokens_of(generate(checkpoint, "a", strategy=Greedy(), **options))
    assert tokens_of(generate(checkpoint, "a", strategy=Sample(top_p=0.9), **options)) != greedy
    monkeypatch.setattr(sampling, "top_p", lambda logprobs, p: sampling.top_k(logprobs, 1))
    checkpoint = random_checkpoint(layers=1, dropout=0.5)  # the same weights, which JAX has not compiled for yet
    assert tokens_of(generate(checkpoint, "a", strategy=Sample(top_p=0.9), **options)) == greedy


def test_sampled_frequencies_match_the_distribution():
    checkpoint, draws = toy(1), 4000
    results = generate(checkpoint, ["ab"] * draws, strategy=Sample(temperature=2), max_new_tokens=2, seed=0)
    counts = np.zeros((4, 4))
    for result in results:
        counts[tuple([*result.tokens, 3, 3][:2])] += 1
    tempered = [jax.nn.softmax(next_logprobs(checkpoint.model, [0, 1, *new]) / 2) for new in ([], [0], [1], [2])]
    expected = draws * np.array(tempered[0])[:, None] * np.array([*tempered[1:], [0, 0, 0, 1]])
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_rows_differ_a_seed_repeats_and_new_values_compile_nothing():
    checkpoint, lowered = random_checkpoint(seed=5, layers=1), []

    def listen(event, *_, **__):
        lowered.extend([event] * ("mlir" in event))

    def sample(prompt="a", seed=1, limit=20, **filters):
        strategy = Sample(**{"top_k": 200} | filters)
        return tokens_of(generate(checkpoint, [prompt] * 2, strategy=strategy, seed=seed, max_new_tokens=limit))

    jax.monitoring.register_event_duration_secs_listener(listen)
    first, compiled = sample(), len(lowered)
    assert first[0] != first[1]
    assert first == sample() != sample(seed=2)
    greedy = sample(temperature=0)
    assert greedy == sample(temperature=1e-8) == sample(top_k=1) == sample(top_p=1e-9) == sample(min_p=1.0)
    assert sample(top_k=257) == sample(top_k=10**9)
    sample("another, much longer prompt", limit=30, temperature=0.7, top_p=0.9)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert len(lowered) == compiled > 0
    assert greedy == tokens_of(generate(checkpoint, ["a"] * 2, strategy=Greedy(), max_new_tokens=20))


def test_text_ends_when_every_token_would_repeat():
    [result] = generate(toy(0), "abcd", strategy=Greedy(), no_repeat_ngram=1)
    assert (result.tokens, result.finish) == ([], "end")


def test_padding_rows_of_the_vocabulary_are_never_emitted():
    [result] = generate(random_checkpoint(vocab_size=1024), "a", seed=0, max_new_tokens=30)
    assert 0 < max(result.tokens) < 256


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(strategy=Greedy()),
        dict(strategy=Sample(temperature=1.5, top_p=0.98), seed=3, repetition_penalty=1.1, no_repeat_ngram=30),
    ],
)
def test_speculation_gives_the_same_tokens_in_fewer_passes(trained, options):
    for checkpoint, gain in (load(trained), 1.5), (random_checkpoint(positions="learned", future=FUTURE), 1):
        for more in dict(max_new_tokens=61), dict(max_new_tokens=40, stop="."):
            plain, fast = (generate(checkpoint, PROMPTS, speculative=on, **options, **more) for on in (False, True))
            assert tokens_of(fast) == tokens_of(plain)
            assert [c.logprob for c in fast] == pytest.approx([c.logprob for c in plain], abs=1e-3)
            assert gain <= np.mean([c.tokens_per_pass for c in fast]) <= 3


@pytest.mark.parametrize("strategy", [Greedy(), Beam(width=2)])
def test_the_gpus_loop_gives_the_same_tokens(monkeypatch, strategy):
    expected = generate(toy(2), ["a", "cb"], strategy=strategy, max_new_tokens=21)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    retraced = Checkpoint(random_model(2, vocab_size=4, layers=1, dropout=0.5), toy(2).tokenizer)
    assert tokens_of(generate(retraced, ["a", "cb"], strategy=strategy, max_new_tokens=21)) == tokens_of(expected)


@given(st.text("abé", min_size=1, max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=2))
def test_stop_texts_and_characters_may_straddle_tokens(text, stops):
    tokenizer = Tokenizer.from_merged([b"ab", b"aba", b"\xa9a", b"b\xc3"])
    tokens, shown = tokenizer.encode(text), []
    transcript = TextSequence(tokenizer, "", [0], stops, len(tokens))
    for token in tokens:
        if not transcript.finish:
            transcript.append(token, -1.0, False)
        shown.append(transcript.text)
    prefixes = [tokenizer.decode(tokens[:n]) for n in range(len(tokens) + 1)]
    used = next((n for n, prefix in enumerate(prefixes) if any(stop in prefix for stop in stops)), None)
    expected = text if used is None else text[: min(prefixes[used].find(s) for s in stops if s in prefixes[used])]
    assert (transcript.text, transcript.tokens) == (expected, tokens[:used])
    assert (transcript.finish, transcript.logprob) == ("length" if used is None else "stop", -len(tokens[:used]))
    assert all(map(expected.startswith, shown))


def test_a_stream_joins_to_generates_text(trained):
    checkpoint, options = load(trained), dict(strategy=Greedy(), stop="vu.")
    pieces = list(stream(checkpoint, "caf", **options))
    assert len(pieces) > 2
    assert "".join(pieces) == generate(checkpoint, "caf", **options)[0].text == "é naïve, déjà "


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(strategy=Beam(), max_new_tokens=33), "cannot slide"),
        (dict(strategy=Beam(), speculative=True), "beam search"),
        (dict(speculative=True), "look-ahead heads"),
        (dict(max_new_tokens=-1), "max_new_tokens"),
        (dict(repetition_penalty=0), "repetition_penalty"),
        (dict(stop=[""]), "--stop"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        stream(random_checkpoint(), "a", **options)


@pytest.mark.parametrize("strategy", [Sample(), Beam(width=2)])
def test_nan_logits_are_an_error_and_not_token_zero(strategy):
    with pytest.raises(RunError, match="not finite"):
        generate(random_checkpoint(scale=math.nan), "a", strategy=strategy, max_new_tokens=3)


def test_a_keyword_of_a_strategy_and_a_path_for_a_checkpoint_are_explained():
    with pytest.raises(UsageError, match=r"strategy=Sample\(temperature="):
        generate(random_checkpoint(), "a", temperature=0.5)
    with pytest.raises(UsageError, match=r"minillm.load\('my/run'\)"):
        generate("my/run", "a")


def test_a_space_at_the_end_of_a_prompt_and_a_typed_line_break_get_notes(caplog):
    words = Checkpoint(random_model(vocab_size=258), Tokenizer.from_merged([b" c"]))
    with caplog.at_level("INFO", "minillm"):
        stream(random_checkpoint(), "The ", stop="\n")
        stream(words, "The")
        assert not caplog.text
        stream(words, "The ", stop="\\n")
    assert "ends in a space" in caplog.text and "backslash" in caplog.text


def test_predict_takes_a_very_long_prompt():
    checkpoint = random_checkpoint(context=65536, layers=1, width=4, heads=2)
    assert len(predict(checkpoint, "ab" * 1500).candidates) == 10
    longest = fill_caches.lower(checkpoint.model, np.zeros((1, 65536), np.int32), 65536).compile()
    assert longest.memory_analysis().temp_size_in_bytes < 2**30  # all its scores would take 32 times that


@given(st.lists(st.integers(0, 4), min_size=1, max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1))
def test_the_automaton_finds_exactly_the_stop_texts(tokens, stops):
    pieces, stops = (b"a", b"b", b"abab", b"ca", b""), tuple(stop.encode() for stop in stops)
    table, state = stop_texts._transitions(pieces, stops), 0
    for token in tokens:
        state = table[state, token]
    assert (state == len(table) - 1) == any(stop in b"".join(pieces[token] for token in tokens) for stop in stops)


def test_repeated_calls_do_not_accumulate_memory():
    checkpoint = random_checkpoint()

    def call():
        generate(checkpoint, "ab", max_new_tokens=3)
        score(checkpoint, [("ab", "c")])

    call()
    tracemalloc.start()
    for _ in range(10):
        call()
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert kept[0] < 200_000  # a new `jax.jit` object for each check of the KV cache would keep 700,000 bytes
