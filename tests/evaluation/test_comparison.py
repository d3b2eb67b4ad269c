"""Figures for each document, and whether a difference is real."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import PROSE, SMALL, flags, random_checkpoint, random_model, read_rows, write_rows

from minillm import GPT, Checkpoint, TrainConfig, UsageError, compare, perplexity, save, train
from minillm.evaluation import noise
from minillm.evaluation.noise import Estimate, difference
from minillm.storage import runs
from minillm.tokenization.tokenizer import train_bpe


def test_documents_add_up_to_the_total_and_give_its_standard_error(cli, trained, tmp_path):
    texts = [PROSE[at : at + 30 + at // 9] for at in range(0, 900, 100)]
    data = write_rows(tmp_path / "a.jsonl", [{"id": "empty", "text": ""}, *({"text": text} for text in texts)])
    result = cli("eval", trained, "--data", data, "--per-document", tmp_path / "rows.jsonl", "--json").json
    empty, *rows = read_rows(tmp_path / "rows.jsonl")
    assert (empty["id"], empty["tokens"], empty["loss"], rows[1]["source"], rows[1]["document"]) == (
        "empty",
        0,
        None,
        f"{data}:3",
        2,
    )
    tokens, losses, sizes, bits = (
        np.array([row[k] for row in rows]) for k in ("tokens", "loss", "bytes", "bits_per_byte")
    )
    assert (tokens.sum(), tokens @ losses) == pytest.approx((result["tokens"], result["tokens"] * result["loss"]))
    assert sizes @ bits == pytest.approx(result["bytes"] * result["bits_per_byte"])
    variance = 9 / 8 * np.square(tokens * (losses - result["loss"])).sum()
    assert result["loss_stderr"] == pytest.approx(math.sqrt(variance) / tokens.sum())


@pytest.mark.slow
def test_the_interval_of_one_long_text_covers_the_truth_about_95_times_in_100():
    """The text keeps to a subject for a while, so its tokens are far from independent."""
    checkpoint, rng, results = random_checkpoint(layers=1), np.random.default_rng(0), []
    for _ in range(200):
        text = "".join(rng.choice(list("aeiouxyz"), 200).repeat(20))
        results.append(perplexity(checkpoint, text, stride=32))
    losses, errors = np.array([(result.loss, result.loss_stderr) for result in results]).T
    assert 0.9 <= np.mean(np.abs(losses - losses.mean()) < noise.margin(1, 19) * errors) <= 0.99


@pytest.mark.parametrize(("seeds", "measured"), [(1, "text"), (3, "both")])
def test_equal_models_differ_by_more_than_the_noise_about_one_time_in_20(seeds, measured):
    rng, sizes = np.random.default_rng(0), np.arange(10.0, 40)

    def group(hardness):
        fit = hardness + rng.normal(0, 0.2, 30)
        sums = [sizes * (fit + rng.normal(0, 0.05 * (seeds > 1))) for _ in range(seeds)]
        return [Estimate(x.sum() / sizes.sum(), np.array([x, sizes])) for x in sums]

    found = [difference(group(hardness), group(hardness)) for hardness in rng.normal(5, 2, (600, 30))]
    assert {x.noise for x in found} == {measured}
    assert 0.92 <= np.mean([x.within_noise for x in found]) <= 0.98


def test_compare_pairs_across_tokenizers_and_reads_a_string_as_a_path(trained, prose, tmp_path):
    save(Checkpoint(random_model(vocab_size=270), train_bpe([PROSE], 270)), tmp_path / "bpe")
    best, other = (result := compare([tmp_path / "bpe", trained], str(prose))).models
    assert best.result.bytes == len(PROSE.encode()) and best.difference is None
    assert other.difference.value == pytest.approx(other.result.bits_per_byte - best.result.bits_per_byte)
    assert 0 < other.difference.low < other.difference.value and "data variance only" in result.reason
    assert "within the noise" not in result.reason


@pytest.mark.slow
def test_compare_groups_seeds_and_follows_a_run_through_its_checkpoints(cli, prose, tmp_path):
    names = {f"{clip}-{seed}": dict(clip=clip, seed=seed) for clip in (1.0, 1.01) for seed in (0, 1)}
    results = {
        name: cli("train", *flags(data=prose, out=tmp_path / name, **SMALL, **names[name]), "--json").json
        for name in names
    }
    folders = [tmp_path / name for name in names]
    result = cli("compare", *folders, "--json").json
    assert set(result["models"][0]["settings"]) == {"seed", "clip"}
    [group] = [group for group in result["groups"] if str(folders[0]) in group["models"]]
    losses = [results[name]["validation"]["loss"] for name in ("1.0-0", "1.0-1")]
    assert (group["mean"], group["spread"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
    gains = np.subtract(losses, [results[name]["validation"]["loss"] for name in ("1.01-0", "1.01-1")])
    behind = result["groups"][1]["difference"]
    assert behind["high"] - behind["value"] == pytest.approx(12.706 * np.ptp(gains) / 2, rel=1e-3)
    assert ("within" if behind["low"] < 0 else "larger than") + " the noise" in result["reason"]
    assert "seed variance only" in result["reason"]
    assert "both data and seed variance" in cli("compare", *folders, "--data", prose).out
    assert re.search(r"1\.01-1 .* 20 +\d\.\d{4}", cli("compare", *folders, folders[0]).out)  # five get a row each
    curve = cli("compare", folders[0], "--checkpoints", "--data", prose, "--json").json["models"]
    assert [entry["step"] for entry in curve] == runs.saved_steps(folders[0]) == [20, 16]


def test_runs_that_share_a_seed_are_paired():
    luck, gains = [2.0, 2.05, 1.97], [-0.0036, 0.0089, 0.0086]
    best, other = ([Estimate(x, None, seed) for seed, x in enumerate(values)] for values in (luck, np.add(luck, gains)))
    found = difference(other[::-1], [*best, Estimate(9.0, None, 7)])
    assert (found.value, found.high - found.value) == pytest.approx((0.0046, 0.0177), abs=1e-4)
    unpaired = difference([x._replace(seed=x.seed + 3) for x in other], best)
    assert unpaired.high - unpaired.value > 0.08


def test_seeds_stay_together_whichever_step_was_best_and_two_get_a_verdict(cli, prose, tmp_path):
    (harder := tmp_path / "val.txt").write_text(
        bytes(range(48, 88)).decode() * 3
    )  # learning the prose only harms it, so the first is best
    for seed in 0, 1:
        cli(
            "train",
            *flags(
                data=prose,
                val_data=harder,
                out=tmp_path / str(seed),
                seed=seed,
                eval_every=4 + seed,
                learning_rate=0.1,
                **SMALL,
            ),
        )
    result = compare([tmp_path / "0", tmp_path / "1"], prose)
    assert len({entry.step for entry in result.models}) == 2 and [len(x.models) for x in result.groups] == [2]
    assert "within the noise: they differ only in their seed" in result.reason


def test_variants_with_equal_settings_are_no_seeds_of_each_other(prose, tmp_path):
    config = TrainConfig(data=prose, **SMALL | dict(steps=1, optimizer="adamw", dropout=0.0))
    for seed in 0, 1:
        train(replace(config, out=tmp_path / str(seed), seed=seed), loss=lambda x, _, seed=seed: (1 + seed) * x[..., 0])
    result = compare([tmp_path / "0", tmp_path / "1"])
    assert not result.groups and set(result.models[0].settings) == {"seed", "code"}
    with pytest.raises(UsageError, match="1 classes for 2 models"):
        compare([tmp_path / "0", tmp_path / "1"], model=[GPT])


@pytest.mark.parametrize("x", ["steps", "tokens", "flops", "seconds"])
def test_curves_are_drawn_against_any_axis(cli, trained, prose, tmp_path, monkeypatch, x):
    drawn, out = [], tmp_path / "a.svg"
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure.axes[-1]))
    cli("plot", "runs", trained, "--x", x, "--out", out)
    (short := tmp_path / "short.txt").write_text(PROSE[:100], "utf-8")
    result = cli("compare", trained, "--checkpoints", "--data", short, "--x", x, "--out", out, "--json").json
    [last] = [entry["result"]["loss"] for entry in result["models"] if entry["step"] == 300]
    end = {"steps": 300, "tokens": 300 * 8 * 32, "flops": runs.read_metrics(trained)[-1]["flops"]}.get(x)
    assert [axes.lines[0].get_xdata()[-1] for axes in drawn] == [end or runs.progress_along(trained, x)[300]] * 2
    assert drawn[1].lines[0].get_ydata()[-1] == last and drawn[0].get_xlabel() == x
