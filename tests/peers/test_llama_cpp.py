"""Our GGUF files, run by llama.cpp itself."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import BYTES, LLAMA, PROSE, foreign, llama_cpp, random_model

from minillm import Checkpoint, Greedy, TrainConfig, export, generate, load, train
from minillm.tokenization.tokenizer import Tokenizer, train_bpe

pytestmark = [pytest.mark.compare, pytest.mark.skipif(not shutil.which("llama-completion"), reason="no llama.cpp")]
MANUAL = Path(__file__).parents[2] / "docs/fine-tuning.md"
PROMPT = "In 1492, 你好, the cat's naïve café was"
EXACTLY = "--temp 0 -ctk f32 -ctv f32 --flash-attn off -no-cnv --no-display-prompt --no-warmup -c 256 -t 1"


def assert_same_tokens(checkpoint, file, prompt=PROMPT, quantize=None, penalty=1.0):
    export(checkpoint, file, quantize=quantize)
    [ours] = generate(checkpoint, prompt, strategy=Greedy(), max_new_tokens=16, repetition_penalty=penalty)
    command = ["llama-completion", "-m", file, "-p", prompt, "-n", str(len(ours.tokens)), *EXACTLY.split()]
    command += ["--repeat-penalty", str(penalty)]
    theirs = llama_cpp(*command)
    expected = b"".join(checkpoint.tokenizer.pieces[token].partition(b"\0")[0] for token in ours.tokens)
    assert theirs == expected + b"\n\n" and len(set(ours.tokens)) > 3


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("bytes", dict(positions="rope")),
        ("bpe", dict(positions="rope", rope_base=50.0, kv_heads=1, mlp_width=24)),
        ("bpe", dict(positions="sinusoidal")),
        ("gpt2", dict(positions="learned", untied=True)),
        ("bpe", LLAMA),
        ("llama 3", LLAMA | dict(rope_scaling=(8.0, 1.0, 4.0, 16))),
        ("bytes", LLAMA | dict(untied=True)),
    ],
)
def test_our_models_give_the_same_greedy_tokens(tmp_path, name, shape):
    tokenizer = foreign(name) if name == "llama 3" else Tokenizer.named(name) or train_bpe([PROSE], 300)
    model = random_model(**shape, width=32, context=256, vocab_size=tokenizer.vocab_size)
    assert_same_tokens(Checkpoint(model, tokenizer), tmp_path / "a.gguf", penalty=3.0)  # or it repeats one token


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_so_do_gpt2_and_smollm2(tmp_path, name):
    assert_same_tokens(checkpoint := load(name), tmp_path / "a.gguf")
    assert_same_tokens(checkpoint, tmp_path / "b.gguf", "1, 2, 3, 4, 5, 6,", "q8_0")  # a text that leaves no doubt
    assert (tmp_path / "b.gguf").stat().st_size < 0.3 * (tmp_path / "a.gguf").stat().st_size


def test_a_short_position_table_does_not_abort_llama_cpp_past_the_context(tmp_path):
    export(Checkpoint(random_model(positions="learned", width=32, context=64), BYTES), tmp_path / "a.gguf")
    command = ["llama-completion", "-m", tmp_path / "a.gguf", "-p", "a", "-n", "300", "--ignore-eos", "-no-cnv"]
    assert len(llama_cpp(*command)) > 64


def test_the_documented_command_samples_from_a_model_of_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("\n".join(a + b + "la" for a in "bdkms" for b in "aeiou"))
    config = TrainConfig(data="a.txt", val_data="a.txt", lines=True, preset="micro", steps=60, out=tmp_path / "run")
    export(load(train(config).run), tmp_path / "names.gguf")
    [line] = re.findall(r"^llama-batched -m names.gguf.*", MANUAL.read_text("utf-8"), re.MULTILINE)
    assert re.search(rb"sequence \d:\n\n[bdkms][aeiou]la\n", llama_cpp(*shlex.split(line)))
