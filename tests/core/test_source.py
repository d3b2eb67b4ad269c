import functools

import jax
import pytest
from helpers import BYTES, FUTURE, LLAMA, random_model, with_attention

from minillm import Attention, Checkpoint, UsageError, export, save
from minillm.core import gpt, layers
from minillm.experiments import source
from minillm.system import edits


def test_the_released_source_is_known_as_stock():
    remedy = "If these files compute what they did, run: python -m minillm.system.edits"
    assert edits.RELEASED.read_text() == edits.listing(), remedy
    assert all(source.is_stock(random_model(**shape)) for shape in (LLAMA, dict(future=FUTURE, positions="learned")))
    assert edits.are_none(edits.TRAINING + edits.SAMPLING)


def test_line_ends_are_no_edit_and_a_line_is(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/gpt.py").write_bytes(source.AS_IMPORTED["gpt.py"].replace(b"\n", b"\r\n"))
    assert edits._line(tmp_path / "model/gpt.py") in edits.listing()
    monkeypatch.setattr(edits, "_released", [line for line in edits._released if "gpt.py" not in line])
    assert not source.is_stock(random_model())


def itself(*arguments):
    return arguments[0]


@pytest.mark.parametrize(
    "patch", [itself, jax.jit(itself), functools.partial(itself), staticmethod(itself), jax.nn.relu]
)
@pytest.mark.parametrize("owner", ["class", "module", "library", "instance"])
def test_no_patch_passes_for_stock_whatever_kind_of_object_it_is(monkeypatch, owner, patch):
    model = jax.tree.map(lambda x: x, random_model())
    if owner == "instance":
        vars(model.h[1].attn)["score_mod"] = patch
    else:
        places = {"class": (Attention, "score_mod"), "module": (gpt, "rope"), "library": (jax.nn, "gelu")}
        monkeypatch.setattr(*places[owner], patch)
    assert not source.is_stock(model)


def test_nor_does_a_constant_a_default_or_a_subclass(monkeypatch):
    model = random_model()
    for patch in (layers, "INIT_STD", 0.03), (layers.rope, "__defaults__", (5.0, None)):
        with monkeypatch.context() as patched:
            patched.setattr(*patch)
            assert not source.is_stock(model)
    assert source.is_stock(model) and not source.is_stock(random_model(model_class=with_attention()))


@pytest.mark.parametrize(("name", "value"), [("epsilon", 0.5), ("extra", functools.partial(itself))])
@pytest.mark.parametrize("write", [save, export])
def test_no_file_loses_a_patch_of_an_instance(tmp_path, write, name, value):
    model = jax.tree.map(lambda x: x, random_model())
    vars(model.ln_f)[name] = value
    with pytest.raises(UsageError, match=f"ln_f.{name} is not what GPT builds"):
        write(Checkpoint(model, BYTES), tmp_path / "a")
