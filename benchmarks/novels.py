"""Datasets for tuning and evaluating `--minutes`.

Most of the novels are training data. Passages by three held-out authors are the validation and test data.
"""

from pathlib import Path

HELD_OUT = "Conrad", "Kipling", "Schreiner"  # each of these authors has one book in the collection
PASSAGE = 40_000  # characters per held-out passage


def prepare(novels: Path, folder: Path) -> dict[str, Path]:
    """Write each dataset to a subfolder of `folder`, and return the paths by name.

    `tune` (validation) and `test` are different passages of the held-out books. The smaller training sets take the same
    number of characters from each training book.
    """
    books = {file.name.split("_")[0] + file.stem: file.read_text("utf-8") for file in sorted(novels.glob("*.txt"))}
    held = [text for name, text in books.items() if name.startswith(HELD_OUT)]
    rest = [text for name, text in books.items() if not name.startswith(HELD_OUT)]
    assert len(held) == 3, f"{novels} needs a book by each of {HELD_OUT}, named like Conrad_Almayer_1895.txt"
    parts = {"all": rest, "tune": [x[50_000:][:PASSAGE] for x in held], "test": [x[200_000:][:PASSAGE] for x in held]}
    parts |= {
        name: [x[10_000:][: size // len(rest)] for x in rest] for name, size in (("1MB", 10**6), ("100KB", 10**5))
    }
    for name, texts in parts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, text in enumerate(texts):
            (folder / name / f"{number:02d}.txt").write_text(text, "utf-8")
    return {name: folder / name for name in parts}
