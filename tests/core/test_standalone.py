"""The core stays small, and works as a copy under another name, without minillm."""

import ast
import io
import re
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import BYTES, FUTURE, PROSE, SMALL, random_model

import minillm
from minillm.core import checkpoint, config, decode, gpt, perplexity, train
from minillm.core.beam import beam_search
from minillm.core.parameters import params_of
from minillm.core.sampling import DecodingConfig
from minillm.storage import runs
from minillm.system.progress import quiet
from minillm.training.make_plan import make_plan
from minillm.training.plan import OwnCode

CORE = Path(minillm.__file__).parent / "core"
FILES = sorted(CORE.glob("*.py"))
LIBRARIES = {"jax", "jaxtyping", "flax", "optax", "numpy", "safetensors", *sys.stdlib_module_names}


def code_tokens(file):
    ignored = {tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}
    tokens = tokenize.generate_tokens(io.StringIO(file.read_text("utf-8")).readline)
    return [token for token in tokens if token.type not in ignored and not token.string.startswith('"""')]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later Pythons count an f-string as several tokens")
def test_the_core_is_small_without_dense_lines():
    tokens = {file: code_tokens(file) for file in FILES}
    total, lines = sum(map(len, tokens.values())), sum(len({x.start[0] for x in own}) for own in tokens.values())
    assert total <= 14_000 and total / lines < 13
    assert max(len(file.read_text("utf-8").splitlines()) for file in FILES) <= 250


def test_the_core_imports_only_itself_and_its_libraries_and_lists_its_files():
    for node in (node for file in FILES for node in ast.walk(ast.parse(file.read_text("utf-8")))):
        if isinstance(node, ast.Import):
            assert {alias.name.partition(".")[0] for alias in node.names} <= LIBRARIES
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 1 or (node.level == 0 and node.module.partition(".")[0] in LIBRARIES)
    listed = re.findall(r"^    (\w+\.py) ", (CORE / "__init__.py").read_text("utf-8"), re.MULTILINE)
    assert sorted([*listed, "__init__.py"]) == [file.name for file in FILES]


def test_a_renamed_copy_trains_scores_and_generates_with_xlas_optimizations_on(prose, tmp_path, monkeypatch):
    shutil.copytree(CORE, tmp_path / "mygpt")
    example = (CORE.parents[1] / "examples/train_by_hand.py").read_text("utf-8").replace("minillm.core", "mygpt")
    (tmp_path / "run.py").write_text(f"import sys; sys.modules['minillm'] = None  # importing it now fails\n{example}")
    for name in "JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS", "PYTHONPATH":
        monkeypatch.delenv(name, raising=False)
    out = subprocess.check_output([sys.executable, "run.py", prose, "150"], cwd=tmp_path, encoding="utf-8")
    assert float(re.search(r"Held-out loss (\S+),", out)[1]) < 0.3
    assert len(set(out.partition("Sampled:")[2].split()) & set(PROSE.split())) > 8


def test_the_core_gives_the_packages_perplexity_and_tokens(tmp_path):
    ours = minillm.Checkpoint(random_model(future=FUTURE), BYTES)
    minillm.save(ours, tmp_path / "saved")
    model, ids = checkpoint.load(tmp_path / "saved"), list(PROSE[:100].encode())
    assert type(model) is gpt.GPT and type(model.config) is config.ModelConfig
    expected = minillm.perplexity(ours, PROSE[:100], stride=5, start_token=False).perplexity
    assert perplexity.perplexity(model, ids, stride=5) == pytest.approx(expected, rel=1e-5)
    assert (
        minillm.perplexity(minillm.Checkpoint(model, BYTES), PROSE[:100], stride=5, start_token=False).perplexity
        == expected
    )

    settings = DecodingConfig(top_k=50, top_p=0.9, seed=3, end_tokens=(256,))
    sampled = minillm.generate(
        ours, ["a", "bc"], strategy=minillm.Sample(top_k=50, top_p=0.9), seed=3, max_new_tokens=40
    )
    assert decode.generate(model, [[97], [98, 99]], 40, settings) == [x.tokens for x in sampled]
    beam_search(model, [best := decode.Sequence([97], 9)], settings, 3)
    assert best.tokens == minillm.generate(ours, "a", strategy=minillm.Beam(width=3), max_new_tokens=9)[0].tokens


def test_the_core_trains_as_the_package_does(prose, tmp_path):
    plan, data, _ = make_plan(minillm.TrainConfig(data=prose, **SMALL), OwnCode(), quiet)
    minillm.train(minillm.TrainConfig(data=prose, out=tmp_path / "run", **SMALL))
    model = gpt.GPT(checkpoint.config_from_dict(checkpoint.config_to_dict(plan.model)), key=jax.random.key(0))
    steps = list(train.train(model, data.batch, plan.hyperparameters))
    expected = [row["loss"] for row in runs.read_metrics(tmp_path / "run")]
    assert [float(metrics["loss"]) for _, metrics in steps] == pytest.approx(expected, rel=1e-4)

    checkpoint.save(steps[-1][0], tmp_path / "own")
    np.testing.assert_equal(*(jax.device_get(params_of(x)) for x in (checkpoint.load(tmp_path / "own"), steps[-1][0])))
    with pytest.raises(FileExistsError):
        checkpoint.save(model, tmp_path / "own")
