import jax
import numpy as np
from helpers import random_model

from benchmarks.steps import plan_for
from minillm import ModelConfig
from minillm.core.optimizer import make_optimizer
from minillm.core.parameters import params_of
from minillm.training.step import optimizer_for


def test_muon_takes_any_matrix_and_treats_each_on_its_own():
    rng, shapes = np.random.default_rng(0), dict(square=(12, 12), odd=(12, 32), narrow=(12, 2), stack=(2, 9, 4))
    grads = {name: np.float32(rng.standard_normal(shape)) for name, shape in shapes.items()}
    zeros, config = jax.tree.map(np.zeros_like, grads), plan_for(ModelConfig(width=12, heads=2), weight_decay=0)
    optimizer = make_optimizer(config.hyperparameters, dict.fromkeys(grads, "matrix"), 12, 1.0)
    moved, _ = jax.jit(optimizer.update)(grads, optimizer.init(zeros), zeros, step=0)
    for name, grad in grads.items():
        u, _, v = np.linalg.svd(grad, full_matrices=False)
        expected = -0.2 * max(grad.shape) ** 0.5 * u @ v
        assert np.linalg.norm(moved[name] - expected) < 0.35 * np.linalg.norm(expected), name


def test_muon_orthogonalizes_the_blocks_matrices_only():
    grads, optimizer = params_of(random_model(layers=1)), optimizer_for(plan_for(random_model(layers=1).config), 1.0)
    zeros = jax.tree.map(np.zeros_like, grads)
    moved, state = jax.jit(optimizer.update)(grads, optimizer.init(zeros), zeros, step=0)
    assert {name for name in grads if f"variance.{name}" not in state} == {
        f"h.0.{part}.weight" for part in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    }
    for name, square in ("h.0.attn.c_attn.weight", np.s_[:, 16:32]), ("h.0.mlp.c_proj.weight", np.s_[32:48]):
        u, _, v = np.linalg.svd(grads[name][square])
        assert np.linalg.norm(-moved[name][square] / 0.8 - u @ v) < 0.35 * np.linalg.norm(u @ v)
