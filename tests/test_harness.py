"""The adapter under the real lm-evaluation-harness, against the harness's own back end for transformers."""

import json
import subprocess
import sys

import pytest
from helpers import PROSE, SENTENCES, random_model, write_rows

from minillm import Checkpoint, evaluate_task, export, load
from minillm.text.tokenizer import train_bpe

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
        command = [sys.executable, "-m", *program, *common.split(), "--log_samples", "--output_path", name]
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
