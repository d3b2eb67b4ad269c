"""Rows as people really have them give what the clean JSON Lines file gives."""

import contextlib
import csv
import gzip
import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from helpers import SMALL, documents, flags, random_checkpoint, write_rows
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from xopen import xopen

from minillm import Corpus, UsageError, perplexity
from minillm.data import files, rows, tables

TEXTS = ['She said "no",\ntwice; then\tleft.', "A café.", "a text", " Two, three"]
LINES = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(TEXTS))


def sheet(table, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(table)
    return out.getvalue()


@given(
    texts=st.lists(st.text('ab é,;\t"\n', min_size=1).filter(str.strip), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    name=st.sampled_from(["text", "Text", " TEXT "]),
    above=st.sampled_from([[], [["Posts of March"], []], [["Export", "", ""], ["", "", ""]]]),
    alone=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_sheet_gives_its_column(tmp_path_factory, texts, delimiter, quoting, name, above, alone, encoding):
    table = [["id", name, "likes"], *([n, text, 0] for n, text in enumerate(texts)), ["", "", ""]]
    table = [row[:1] for row in above] + [row[1:2] for row in table] if alone else above + table
    file = tmp_path_factory.mktemp("sheet") / ("a.tsv" if delimiter == "\t" else "a.CSV")
    file.write_bytes(sheet(table, delimiter=delimiter, quoting=quoting).encode(encoding))
    assert documents(Corpus.from_files(file)) == [text.rstrip() for text in texts]


CELLS = st.lists(st.sampled_from(["text", "prompt", "completion", "id", "a", "7", " ", ", ", ";", '"']), min_size=1)
CELLS = CELLS.map("".join).filter(str.strip)


@settings(max_examples=150)
@given(
    body=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=6),
    header=st.sampled_from([["id", "text"], ["text", "kind"], ["", "text"], ["kind", "text", "id"]]),
    delimiter=st.sampled_from([",", ";", "\t", "joined by tabs"]),
    above=st.sampled_from([[], [["Reviews"], []]]),
)
def test_field_names_among_the_cells_are_only_cells(tmp_path_factory, body, header, delimiter, above):
    assume(all([cell.strip() for cell in row[: len(header)]] != header for row in body))  # the header again
    table = [*above, header, *(row[: len(header)] for row in body)]
    if delimiter == "joined by tabs":  # a cell wholly in quotes is what a spreadsheet writes too
        assume(not any(cell[0] == cell[-1] == '"' and cell[1:] for row in body for cell in row))
        content = "".join("\t".join(row) + "\n" for row in table)
    else:
        content = sheet(table, delimiter=delimiter)
    (file := tmp_path_factory.mktemp("sheet") / "a.csv").write_bytes(content.encode())
    assert documents(Corpus.from_files(file)) == [row[header.index("text")].rstrip() for row in body]
    records = tables.read_table(file, files.ReadOptions(), tables.find_table(file, files.ReadOptions()))
    assert [cells for _, cells in records] == list(map(list, table[len(above) :]))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "id;text\n1;We send audio, text, video\n2;Fine, thanks, bye",
            ["We send audio, text, video", "Fine, thanks, bye"],
        ),
        ('id\ttext\n1\t"It was late.\n2\tThe end."', ['"It was late.', 'The end."']),
        ('id\ttext\n1\t"It was\nlate."\n2\t"A ""b"""', ["It was\nlate.", 'A "b"']),
        ("id\ttext\n" + "1\ta\n" * 200 + '2\t"b\n3\tc"', ["a"] * 200 + ['"b', 'c"']),
        ('text\n"No," she said.\nYes, he said.', ['"No," she said.', "Yes, he said."]),
        ("type,content\nimage,cat.png\ntext,Hello\nvideo,a.mp4", None),
        ("Exported,2024,\n,,\nid,text,likes\n1,a,\n2,b,3", ["a", "b"]),
        ("review\ngood\ntext\nbad", None),
    ],
    ids=range(8),
)
def test_a_table_is_known_by_its_shape(tmp_path, content, expected):
    (tmp_path / "a.tsv").write_text(content)
    with contextlib.nullcontext() if expected else pytest.raises(UsageError, match="no field 'text'"):
        assert documents(Corpus.from_files(tmp_path / "a.tsv")) == expected


def test_a_quote_that_only_another_delimiter_would_leave_open_does_not_swallow_a_large_sheet(tmp_path):
    text = "word " * 2000
    (tmp_path / "a.csv").write_text('id,text\n1;"a,b\n' + f"2,{text}\n" * (tables.MAX_ROW_SIZE // len(text) + 9))
    assert documents(Corpus.from_files(tmp_path / "a.csv"))[:2] == ["b", text.rstrip()]


@pytest.mark.parametrize("ending", ["", ".gz", ".bz2", ".xz", ".zst"])
def test_every_format_reads_alike_in_any_archive_and_a_cut_one_is_refused(tmp_path, ending):
    array, table = json.dumps([{"text": text} for text in TEXTS], indent=1), sheet([["id", "text"], *enumerate(TEXTS)])
    for name, content in {"a.jsonl": LINES, "b.json": LINES, "c.json": array, "d.csv": table, "e.txt": "end"}.items():
        with xopen(tmp_path / (name + ending), "wb", threads=0) as file:
            file.write(content.encode())
    assert documents(Corpus.from_files(tmp_path)) == TEXTS * 4 + ["end"]
    if ending:
        (cut := tmp_path / f"a.jsonl{ending}").write_bytes(cut.read_bytes()[:-5])
        for source in cut, tmp_path:
            with pytest.raises(UsageError, match=f"a.jsonl{ending} is truncated"):
                documents(Corpus.from_files(source))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "id,kind,body\n1,text,hello\n"), ("a.json", '[{"body": "hello"}]'), ("a.json", '{\n"body": "hello"\n}')],
)
def test_a_file_without_the_field_is_refused_alone_and_skipped_among_text(tmp_path, caplog, name, content):
    (file := tmp_path / name).write_text(content)
    for source in file, tmp_path:
        with pytest.raises(UsageError, match=f"{name}.*no field 'text'.*'body'.*--text-field (body|NAME)"):
            Corpus.from_files(source)
    assert documents(Corpus.from_files(file, text_field="body")) == ["hello"]
    (tmp_path / "b.txt").write_text("words")
    with caplog.at_level("INFO", "minillm"):
        assert documents(Corpus.from_files(tmp_path)) == ["words"]
    assert "Skipped 1 data or config files" in caplog.text
    with pytest.raises(UsageError, match=f"{name}.*no field 'words'.*'body'"):
        Corpus.from_files(tmp_path, text_field="words")


def test_empty_cells_totals_repeated_headers_and_nulls_are_skipped_and_counted(tmp_path, caplog):
    table = [
        "prompt,completion,n",
        "sum 2 3,5,1",
        ",b,2",
        "c, ,3",
        "prompt,completion,n",
        "d,e,4",
        "Sum,7,1",
        "Total,9,10",
    ]
    (tmp_path / "a.csv").write_text("\n".join(table))
    write_rows(tmp_path / "b.jsonl", [{"Prompt": "f", "COMPLETION": None}, {"Prompt": "g", "COMPLETION": "h"}])
    with caplog.at_level("INFO", "minillm"):
        assert documents(Corpus.from_files(tmp_path)) == ["5", "e", "7", "h"]
    assert caplog.text.count("header): 4.") == caplog.text.count("header): 1.") == 1


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("whole", "field", "expected"),
    [
        ({"name": "Club", "messages": [{"from": "Al", "text": "a"}, {"from": "Bo", "text": "b"}]}, "text", ["a", "b"]),
        ({"version": 1, "data": [{"Text": "a"}, {"Text": "b"}]}, None, ["a", "b"]),
        ({"text": "a", "notes": [{"text": "b"}]}, None, ["a"]),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, None, ["b"]),
    ],
)
def test_rows_under_one_key_are_rows_unless_the_object_is_a_row(tmp_path, indent, whole, field, expected):
    (tmp_path / "a.json").write_text(json.dumps(whole, indent=indent))
    assert documents(Corpus.from_files(tmp_path / "a.json", text_field=field)) == expected


def test_a_programs_rows_are_read_as_a_files(tmp_path):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for given_rows, fields in [
        ([{"Text": "a\r\nb"}, {"Text": None}], {}),
        ([{"q": "a", "a": "b"}], dict(prompt_field="q", text_field="a")),
        ([{"system": "c", "messages": chat}], {}),
    ]:
        corpus = Corpus.from_rows(iter(given_rows), **fields)
        from_file = Corpus.from_files(write_rows(tmp_path / "a.jsonl", given_rows), **fields)
        assert replace(corpus.stats, documents={}, splits={}) == replace(from_file.stats, documents={}, splits={})
        assert documents(corpus) == documents(corpus) != []
    with pytest.raises(UsageError, match="row 1: the row is not an object"):
        Corpus.from_rows(["a"])
    with pytest.raises(UsageError, match="use Corpus.from_rows"):
        Corpus.from_texts([{"text": "a"}])
    assert documents(Corpus.from_texts("ab")) == documents(Corpus.from_texts(iter(["ab"]))) == ["ab"]


def office_file():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "Dear reader")
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF-1.4\nall ASCII", "is a PDF document. Save its text"),
        pytest.param("a.docx", office_file(), "is an office document", id="docx"),
        pytest.param("a.txt", gzip.compress(b"a"), "Rename it to end in .gz", id="gzip"),
        ("a.csv", b'id,text\n1,a\n2,"never closed\n3,b', "line 3: a quote is not closed"),
        ("a.csv", b"id,text\n1,a\n2,one, two", "line 3: 3 cells in a table of 2 columns"),
        ("a.csv", b"Text,TEXT\na,b", "several columns"),
        ("a.json", b'[{"text": "a"},\n{"text": "b', "line 2: not valid JSON"),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', "row 2: no field 'text'"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: no field 'content'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant turn"),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": "a"}]}', "role 'bot' is unknown"),
        ("a.jsonl", b'{"messages": ["a", "b"]}', "must be a list of turns"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "a", "completion": "b"}', "2 is a pair"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_as_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        documents(Corpus.from_files(tmp_path / name))


def test_limits_apply_after_decompressing_and_unescaping(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", 100)
    monkeypatch.setattr(rows, "LONGEST_ARRAY", 100)
    for name, value in (
        ("fits.jsonl", {"text": "🙂" * 100}),
        ("long.jsonl", {"text": "a" * 101}),
        ("b.json", [{"text": "a"}] * 9),
    ):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(json.dumps(value).encode()))
    assert documents(Corpus.from_files(tmp_path / "fits.jsonl.gz")) == ["🙂" * 100]
    for name, message in (
        ("long.jsonl.gz", "a row is longer than the limit of 100"),
        ("b.json.gz", "loaded into memory.*one row per line"),
    ):
        with pytest.raises(UsageError, match=message):
            documents(Corpus.from_files(tmp_path / name))


def test_an_end_of_text_marker_is_no_bytes_and_parts_words():
    result = perplexity(random_checkpoint(), "one<|endoftext|>two <|endoftext|> six")
    assert (result.tokens, result.bytes, result.words) == (13, 11, 3)


def test_a_file_reached_twice_is_read_once(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    (tmp_path / "c.txt").hardlink_to(tmp_path / "a.txt")
    assert documents(Corpus.from_files([tmp_path, tmp_path / "a.txt"])) == ["a", "b"]


def test_an_encoding_that_would_garble_utf8_is_refused(tmp_path):
    for name, encoding in ("a.txt", "cp1252"), ("b.txt", "utf-8-sig"):
        (tmp_path / name).write_text("café", encoding)
    assert documents(Corpus.from_files(tmp_path, encoding="cp1252")) == ["café"] * 2
    (tmp_path / "c.txt").write_text("café", "utf-8")
    with pytest.raises(UsageError, match="c.txt is UTF-8"):
        Corpus.from_files(tmp_path, encoding="cp1252")


def test_validation_documents_that_are_also_trained_on_are_warned_of(cli, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": f"line {n} " * 9} for n in range(9)])
    (val := tmp_path / "b.csv").write_text(sheet([["text"], *([f"line {n} " * 9] for n in range(8, 12))]))
    notes = cli("train", *flags(data=data, val_data=val, out=tmp_path / "run", **SMALL)).err
    assert "23% of --val-data also occurs in the training data" in notes
    assert "given twice" in cli("eval", "x", "--text-field", "a", "--text-field", "b", status=2).err


def test_an_array_whose_first_row_alone_lacks_the_field_is_refused_and_not_read_as_braces(tmp_path):
    (tmp_path / "a.json").write_text('[{"id": 1}, {"id": 2, "text": "a"}]')
    with pytest.raises(UsageError, match="row 1: no field 'text'"):
        documents(Corpus.from_files(tmp_path / "a.json"))


def test_spaces_after_commas_are_text_only_if_the_header_has_none(tmp_path):
    for header, row, expected in ("id, text", '1, "a, b"', "a, b"), ("id,text", "1, a", " a"):
        (tmp_path / "a.csv").write_text(f"{header}\n{row}\n")
        assert documents(Corpus.from_files(tmp_path / "a.csv")) == [expected]


def test_a_data_frames_empty_cell_is_a_null():
    assert documents(Corpus.from_rows([{"text": "a"}, {"text": float("nan")}, {"text": "b"}])) == ["a", "b"]


def test_a_data_frames_array_of_turns_is_a_list():
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    assert Corpus.from_rows([{"messages": np.array(turns)}]).stats == Corpus.from_rows([{"messages": turns}]).stats
