"""The standard benchmarks' layouts. The rows are made up."""

import csv
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import PROSE, flags, random_checkpoint, random_model, write_rows

from minillm import Checkpoint, Score, UsageError, compare, evaluate_task, export, load, save
from minillm.data.files import ReadOptions
from minillm.evaluation import tasks
from minillm.evaluation.benchmarks import layout_of, task_rows
from minillm.evaluation.tasks import is_task_file
from minillm.tokenization.foreign import ForeignTokenizer, definition_of
from minillm.tokenization.tokenizer import train_bpe

SUBJECTS = "algebra", "anatomy"
ENDINGS = ["[substeps] It's wet.", 'says "no".', "waits  a bit [title] Go", "None"]
ASKED = [("Which is wet?", ["rain", 'it\'s "sand"', "None", "7"]), (" Half of 4? ", ["one", "two", "3.5", "4"])] * 2
ROWS = {
    "hellaswag": [
        dict(activity_label="Tea", ctx_a=a, ctx_b=b, endings=ENDINGS, label=str(n))
        for n, (a, b) in enumerate([("Al pours.", "then HE"), ("[header] Boil [title] Fill it. [step]", "")] * 2)
    ],
    "arc_easy": [
        dict(question=question, choices=dict(text=texts[: len(keys)], label=list(keys)), answerKey=keys[1])
        for (question, texts), keys in zip(ASKED, ["ABCD", "1234", "ABC", "ABCD"], strict=True)
    ],
    "mmlu_college_biology": [
        dict(question=question, subject="college_biology", choices=texts, answer=n)
        for n, (question, texts) in enumerate(ASKED)
    ],
    "piqa": [dict(goal=goal, sol1=texts[0], sol2=texts[1], label=n // 2) for n, (goal, texts) in enumerate(ASKED)],
    "winogrande": [
        dict(sentence=sentence, option1="Al", option2="the cat", answer=answer)
        for sentence in ("Al fed the cat as _ was kind.", "_ purred.")
        for answer in "21"
    ],
    "blimp_passive_1": [dict(sentence_good=f"{x} was seen.", sentence_bad=f"{x} was slept.") for x in ("Al", "A cat")],
    "lambada_openai": [dict(text=text) for text in ("the cat sat on the mat", "a dog\nran  in", "we read.", "a b c")],
}
FIRST = {  # the first row's first pair, and its answer
    "hellaswag": ("Tea: Al pours. Then he", "  It's wet.", 0),
    "arc_easy": ("Question: Which is wet?\nAnswer:", " rain", 1),
    "mmlu_college_biology": ('Which is wet?\nA. rain\nB. it\'s "sand"\nC. None\nD. 7\nAnswer:', " A", 0),
    "piqa": ("Question: Which is wet?\nAnswer:", " rain", 0),
    "winogrande": ("Al fed the cat as Al", " was kind.", 1),
    "blimp_passive_1": ("", " Al was seen.", 0),
    "lambada_openai": ("the cat sat on the", " mat", None),
}


def questions(path):
    return [layout_of(row).question(row) for row in task_rows(path, ReadOptions()) if any(row.fields.values())]


def write_sheet(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(records)
    return path


def as_numpy_prints(value):
    """What pandas and `datasets` put in a cell."""
    if isinstance(value, dict):
        return {name: np.array(texts, object) for name, texts in value.items()}
    return np.array(value, object)


@pytest.mark.parametrize("name", ROWS)
def test_a_benchmark_reads_the_same_in_every_format(name, tmp_path):
    rows = ROWS[name]
    expected = questions(write_rows(tmp_path / "a.jsonl", rows))
    assert (*expected[0].pairs[0], expected[0].answer) == FIRST[name]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert questions(tmp_path / "a.parquet") == expected
    for show in json.dumps, repr, as_numpy_prints:
        cells = [[show(x) if isinstance(x, list | dict) else x for x in row.values()] for row in rows]
        assert questions(write_sheet(tmp_path / "a.csv", [list(rows[0]), *cells])) == expected
    assert is_task_file(str(tmp_path), ReadOptions()) == (name != "lambada_openai")
    assert is_task_file(str(tmp_path), ReadOptions(), or_text=True)


def test_the_original_arc_reads_as_the_hubs(tmp_path):
    def original(row):
        choices = [dict(text=text, label=label) for text, label in zip(*row["choices"].values(), strict=True)]
        return dict(question=dict(stem=row["question"], choices=choices), answerKey=row["answerKey"])

    hub = questions(write_rows(tmp_path / "hub.jsonl", ROWS["arc_easy"]))
    assert questions(write_rows(tmp_path / "original.jsonl", map(original, ROWS["arc_easy"]))) == hub


@pytest.mark.parametrize("header", ["", "question,A,B,C,D,answer", "Question,a,b,c,d,Answer"])
def test_mmlus_sheets_read_as_the_hubs_rows_but_for_the_subject(header, tmp_path):
    rows = ROWS["mmlu_college_biology"]
    hub = questions(write_rows(tmp_path / "hub.jsonl", rows))
    assert hub[0].heading.endswith("(with answers) about college biology.\n\n")
    records = [[row["question"], *row["choices"], "ABCD"[row["answer"]]] for row in rows]
    sheet = write_sheet(tmp_path / "sheet.csv", [header.split(",")] * bool(header) + records)
    assert questions(sheet) == [question._replace(heading="") for question in hub]


def test_a_fifth_choice_is_asked_and_a_letter_is_never_a_choices_text(tmp_path):
    table = [["question", *"ABCDE", "answer"], ["Which?", *"BAcde", "B"], ["Which?", *"abcd", "", "D"]]
    five, four = questions(write_sheet(tmp_path / "a.csv", [*table, table[0]]))
    assert five.pairs[4] == ("Which?\nA. B\nB. A\nC. c\nD. d\nE. e\nAnswer:", " E")
    assert (five.answer, len(four.pairs)) == (1, 4)


@pytest.fixture
def asked(monkeypatch):
    """The context before each choice that is scored."""
    contexts = []

    def scores_of(checkpoint, spans, *_):
        for span in spans:
            contexts.append(span.context)
            yield Score(0.0, 1, True)

    monkeypatch.setattr(tasks, "span_of", lambda _, place, context, *rest: SimpleNamespace(tokens=[], context=context))
    monkeypatch.setattr(tasks, "scores_of", scores_of)
    return contexts


def test_mmlus_shots_are_of_the_questions_own_subject(tmp_path, asked):
    def rows(*numbers):
        return [
            dict(question=f"{x} {n}?", subject=x, choices=list("wxyz"), answer=0) for x in SUBJECTS for n in numbers
        ]

    for split, numbers in ("dev", [0, 1]), ("test", [9]):
        (tmp_path / split).mkdir()
        for subject in SUBJECTS:
            table = [[row["question"], *"wxyz", "A"] for row in rows(*numbers) if row["subject"] == subject]
            write_sheet(tmp_path / split / f"{subject}_{split}.csv", table)
    for data, shots_from in (rows(9), rows(0, 1)), (rows(0, 1, 9), None), (tmp_path, tmp_path / "dev"):
        asked.clear()
        evaluate_task(random_checkpoint(), data, shots=2, shots_from=shots_from)
        found = [re.findall(r"\w+ \d", x) for x in dict.fromkeys(asked)]
        assert found == [[f"{x} {n}" for n in (0, 1, 9)] for x in SUBJECTS]
    with pytest.raises(UsageError, match="only 0 rows under .*anatomy"):
        evaluate_task(random_checkpoint(), rows(9), shots=2, shots_from=rows(0, 1)[:2])


def test_a_note_names_the_layout_once(tmp_path, caplog):
    with caplog.at_level("INFO", "minillm"):
        result = evaluate_task(random_checkpoint(), write_rows(tmp_path / "dev.jsonl", ROWS["winogrande"]))
    assert caplog.text.count("dev.jsonl has the fields of WinoGrande") == 1
    assert (result.accuracy, result.chance) == (0.5, 0.5)  # each sentence comes with both answers


def test_compare_takes_the_same_files_and_options(cli, tmp_path):
    save(checkpoint := random_checkpoint(), model := tmp_path / "model")
    piqa, arc, lambada = (write_rows(tmp_path / f"{x}.jsonl", ROWS[x]) for x in ("piqa", "arc_easy", "lambada_openai"))
    options = dict(limit=4, shots=1, shots_from=arc)
    expected = evaluate_task(checkpoint, [piqa, arc], **options)
    assert compare([model], [piqa, arc], **options).models[0].task == expected
    assert cli("compare", model, "--data", piqa, arc).out.count("accuracy on") == 2
    (entry,) = cli("compare", model, "--data", piqa, arc, *flags(**options), "--plain", "--json").json["models"]
    assert (entry["task"]["examples"], entry["task"]["accuracy"]) == (expected.examples, expected.accuracy)
    assert [compare([model], lambada, shots=shots).ranked_by for shots in (None, 0)] == ["loss", "accuracy"]
    (tmp_path / "text.txt").write_text(PROSE, "utf-8")
    assert (
        "--limit applies to tasks" in cli("compare", model, "--data", tmp_path / "text.txt", "--limit", 1, status=2).err
    )


def changed(name, **changes):
    return {field: value for field, value in (ROWS[name][0] | changes).items() if value is not None}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (dict(premise="a", hypothesis="b"), r"\['premise', 'hypothesis'\] are not .*HellaSwag.*\{\"context\": "),
        (dict(text="a fine film", label=1), "are not the fields"),
        (changed("hellaswag", label=""), "test split"),
        (changed("hellaswag", label=None), "test split"),
        (changed("piqa", label=-1), "test split"),
        (changed("winogrande", answer=""), "test split"),
        (changed("mmlu_college_biology", answer=None), "test split"),
        (changed("arc_easy", answerKey=None), "test split"),
        (changed("arc_easy", answerKey="1"), "must be one of"),
        (changed("arc_easy", choices=["a", "b"]), "each with a"),
        (changed("mmlu_college_biology", choices=["a", "b"]), "four choices"),
        (changed("winogrande", answer="0"), "from 1 to 2"),
        (changed("winogrande", sentence="No blank."), "has no _"),
        (changed("piqa", sol2=2), "not a string"),
        (changed("piqa", sol3="c"), "'sol3' would be ignored"),
        (dict(context="a", question="b", choices=["c", "d"], answer=0), "'question' would be ignored"),
        (changed("mmlu_college_biology", Passage="a"), "'passage' would be ignored"),
        (dict(question="1 + 1?", choices=list("1234"), answer="2"), "could be choice 2"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused_with_the_cause(row, message, tmp_path):
    with pytest.raises(UsageError, match=f"test.jsonl, line 1: .*{message}"):
        evaluate_task(random_checkpoint(), write_rows(tmp_path / "test.jsonl", [row]), progress=pytest.fail)


@pytest.fixture(scope="module", params=["no start token", "a start token"])
def both(request, tmp_path_factory):
    """One random model, as ours and under the harness's back end for transformers."""
    from lm_eval.models.huggingface import HFLM

    folder, tokenizer = tmp_path_factory.mktemp("benchmarks") / "model", train_bpe([PROSE], 300)
    if request.param == "a start token":
        tokenizer = ForeignTokenizer(definition_of(tokenizer), tokenizer.start, tokenizer.ends, starts_prompts=True)
    export(Checkpoint(random_model(vocab_size=tokenizer.vocab_size, context=512), tokenizer), folder)
    ours, theirs = load(folder), HFLM(str(folder), device="cpu", batch_size=8)
    assert ours.tokenizer.starts_prompts == (request.param == "a start token")
    return ours, theirs


@pytest.mark.compare
@pytest.mark.parametrize(("name", "shots"), [(name, 0) for name in ROWS] + [(name, 2) for name in list(ROWS)[:5]])
def test_a_benchmark_gets_the_figures_of_the_harnesss_own_task(both, name, shots, tmp_path):
    """It runs BLiMP without shots, and in LAMBADA's it doubles the space before the last word."""
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    file = write_rows(tmp_path / "rows.jsonl", ROWS[name])
    asking = "ctx_a", "question", "goal", "sentence"  # a row that is a shot would not be scored, so these differ
    others = [row | {key: "So " + row[key] for key in asking if key in row} for row in ROWS[name][::-1]]
    solved = write_rows(tmp_path / "solved.jsonl", others)
    folder = Path(lm_eval.__file__).parent / "tasks"
    paths = dict(winogrande="winogrande/default", blimp_passive_1="blimp/passive_1")
    paths["mmlu_college_biology"] = f"mmlu/default/{name}"
    config = load_yaml(folder / f"{paths[name]}.yaml" if name in paths else next(folder.glob(f"*/{name}.yaml")))
    splits = datasets.load_dataset("json", data_files=dict(test=str(file), dev=str(solved)), cache_dir=str(tmp_path))
    config |= dict(custom_dataset=lambda **_: splits, training_split=None, validation_split=None, test_split="test")
    config |= dict(fewshot_split="dev", fewshot_config=dict(sampler="first_n"), num_fewshot=shots)
    theirs = lm_eval.evaluate(both[1], {name: ConfigurableTask(config=config)}, bootstrap_iters=0)

    ours = []
    result = evaluate_task(both[0], file, shots=shots, shots_from=solved if shots else None, on_example=ours.append)
    for example, sample in zip(ours, theirs["samples"][name], strict=True):
        assert example.logprobs == pytest.approx([logprob for logprob, _ in sample["filtered_resps"]], abs=1e-3)
        assert example.correct == sample["acc"]
        assert example.correct_normalized == sample.get("acc_norm", example.correct_normalized)
    if result.perplexity:
        assert result.perplexity == pytest.approx(theirs["results"][name]["perplexity,none"], rel=1e-3)
