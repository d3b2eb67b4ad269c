import jax
import pytest
from helpers import FUTURE, LLAMA, random_model, with_attention

from minillm import Attention
from minillm.model import gpt, source


def test_the_released_source_is_known_as_stock():
    now = source.digest(source.read())
    assert now == source.STOCK, f'If minillm/model computes what it did, set STOCK = "{now}" in its source.py.'
    assert all(source.is_stock(random_model(**shape)) for shape in (LLAMA, dict(future=FUTURE, positions="learned")))


def test_line_ends_are_no_edit():
    assert source.digest({name: x.replace(b"\n", b"\r\n") for name, x in source.read().items()}) == source.STOCK


@pytest.mark.parametrize("owner", ["class", "module", "instance", "file"])
def test_no_kind_of_edit_passes_for_stock(monkeypatch, owner):
    model = jax.tree.map(lambda x: x, random_model())
    if owner == "class":
        monkeypatch.setattr(Attention, "score_mod", lambda self, scores, *_: scores)
    elif owner == "module":
        monkeypatch.setattr(gpt, "rope", lambda x, *_: x)
    elif owner == "instance":
        vars(model.h[1].attn)["score_mod"] = lambda scores, *_: scores
    else:
        monkeypatch.setattr(source, "read", lambda: source.AS_IMPORTED | {"gpt.py": b""})
    assert not source.is_stock(model) and not source.is_stock(random_model(model_class=with_attention()))
