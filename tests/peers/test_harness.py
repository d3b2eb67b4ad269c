"""The adapter under the real lm-evaluation-harness, against the harness's own back end for transformers."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import LLAMA, PROSE, SENTENCES, foreign, random_model, write_rows

from minillm import Checkpoint, evaluate_task, export, load
from minillm.tokenization.tokenizer import train_bpe

pytestmark = pytest.mark.compare
ROWS = [
    dict(context=PROSE[at : at + size], choices=[x.strip() for x in SENTENCES], answer=at % 4, text=PROSE[at:][:900])
    for at, size in [(0, 9), (31, 25), (70, 14), (101, 40), (250, 33)]
]
ASK = dict(doc_to_text="{{context}}", doc_to_target="{{choices[0]}}")
TASKS = {
    "choose": ASK | dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="answer"),
    "continue": ASK | dict(output_type="loglikelihood", doc_to_target=" {{choices[0]}}"),
    "roll": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text"),
    "write": ASK | dict(output_type="generate_until", generation_kwargs=dict(until=["a", "."], max_gen_toks=12)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("harness"), train_bpe([PROSE], 300)
    export(Checkpoint(random_model(vocab_size=tokenizer.vocab_size, context=64), tokenizer), folder / "model")
    rows = dict(data_files=dict(test=str(write_rows(folder / "rows.jsonl", ROWS))), cache_dir=str(folder / "cache"))
    (folder / "tasks").mkdir()
    for name, task in TASKS.items():
        task = dict(task=name, dataset_path="json", dataset_kwargs=rows, test_split="test", **task)
        (folder / "tasks" / f"{name}.yaml").write_text(json.dumps(task))
    return folder


def test_every_kind_of_request_gets_the_answer_that_transformers_gives(folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def answers(name, *program):
        common = f"--model_args pretrained=model --tasks {','.join(TASKS)} --include_path tasks --device cpu"
        command = [
            sys.executable,
            "-m",
            *program,
            *common.split(),
            "--log_samples",
            "--trust_remote_code",
            "--output_path",
            name,
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        files = {task: next((folder / name).rglob(f"samples_{task}_*")) for task in TASKS}
        rows = {task: list(map(json.loads, file.read_bytes().splitlines())) for task, file in files.items()}
        return rows, {task: [x for row in rows[task] for x in row["filtered_resps"]] for task in TASKS}

    (rows, theirs), (_, ours) = answers("theirs", "lm_eval", "run", "--model", "hf"), answers("ours", "minillm.harness")
    assert ours["write"] == theirs["write"] and any(ours["write"])
    assert list(map(float, ours["roll"])) == pytest.approx(list(map(float, theirs["roll"])), rel=1e-5)
    for task in "choose", "continue":
        assert [x[1] for x in ours[task]] == [x[1] for x in theirs[task]]
        assert [float(x[0]) for x in ours[task]] == pytest.approx([float(x[0]) for x in theirs[task]], abs=1e-3)
    result = evaluate_task(load(folder / "model"), folder / "rows.jsonl")
    assert result.accuracy == sum(row["acc"] for row in rows["choose"]) / len(ROWS)
    assert result.accuracy_normalized == sum(row["acc_norm"] for row in rows["choose"]) / len(ROWS)


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Our adapter and the harness's own, on a model that adds a start token."""
    from minillm.harness import MiniLLM

    from lm_eval.api.registry import get_model  # isort: skip

    folder, tokenizer = tmp_path_factory.mktemp("starts"), foreign("llama 3")
    export(Checkpoint(random_model(**LLAMA, vocab_size=tokenizer.vocab_size), tokenizer), folder)
    return MiniLLM(folder, trust_remote_code=True), get_model("hf")(str(folder), device="cpu")


def test_a_start_token_is_scored_as_the_harness_scores_it(both):
    ours, theirs = (model.loglikelihood_rolling(requests(["the cat"], ["<s>the cat"], [PROSE[:400]])) for model in both)
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, dict(num_beams=3), dict(repetition_penalty=1.5, top_k=0), dict(do_sample=True, top_k=1, temperature=1.0)],
)
def test_a_long_prompt_is_cut_and_continued_as_in_the_harness(both, options):
    asked = requests(*((prompt, options | dict(until=[], max_gen_toks=8)) for prompt in (PROSE[:400], "the cat")))
    ours, theirs = (model.generate_until(asked) for model in both)
    assert ours == theirs and all(ours)


def test_an_empty_continuation_and_a_top_k_of_0_are_accepted(both):
    first, empty, last = both[0].loglikelihood(requests(("a", " cat"), ("a", ""), ("a", " cat")))
    assert first == last != empty == (0, True)
    sampling = dict(do_sample=True, temperature=1.0, max_gen_toks=8)
    unset, zero = (both[0].generate_until(requests(*[("a", sampling | more)] * 4)) for more in ({}, dict(top_k=0)))
    assert unset == zero and len(set(zero)) > 2
