"""The texts for choosing and checking `--minutes`: most novels to train on, and three other authors' to score."""

from pathlib import Path

HELD_OUT = "Conrad", "Kipling", "Schreiner"  # each has one book in the collection
PASSAGE = 40_000  # characters of each


def prepare(novels: Path, folder: Path) -> dict[str, Path]:
    """`tune` and `test` are different passages. The smaller training texts take an equal part of each book."""
    books = {file.name.split("_")[0] + file.stem: file.read_text("utf-8") for file in sorted(novels.glob("*.txt"))}
    held = [text for name, text in books.items() if name.startswith(HELD_OUT)]
    rest = [text for name, text in books.items() if not name.startswith(HELD_OUT)]
    assert len(held) == 3, f"{novels} needs a book by each of {HELD_OUT}, named as Conrad_Almayer_1895.txt"
    parts = {"all": rest, "tune": [x[50_000:][:PASSAGE] for x in held], "test": [x[200_000:][:PASSAGE] for x in held]}
    parts |= {
        name: [x[10_000:][: size // len(rest)] for x in rest] for name, size in (("1MB", 10**6), ("100KB", 10**5))
    }
    for name, texts in parts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number, text in enumerate(texts):
            (folder / name / f"{number:02d}.txt").write_text(text, "utf-8")
    return {name: folder / name for name in parts}
