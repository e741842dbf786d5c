"""The benchmark workloads: parameters, one batch and the optimizer of each.

torch_peer.py is the definition of each model. Weights are [in, out] for dense
layers and [out, in, kh, kw] for convolutions; labels and tokens are i64.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

LEARNING_RATE = 1e-3  # Adam everywhere, betas (0.9, 0.999), eps 1e-8
CHECKED_STEPS = 5
GPT_LAYERS, GPT_HEADS = 4, 4

Arrays = dict[str, np.ndarray]


def _init_linear(rng: np.random.Generator, name: str, n_in: int, n_out: int) -> Arrays:
    return {
        f"{name}.w": rng.normal(0, n_in**-0.5, (n_in, n_out)),
        f"{name}.b": rng.normal(0, 0.01, n_out),
    }


def _init_mlp(rng: np.random.Generator, *widths: int) -> Arrays:
    params: Arrays = {}
    for i, (n_in, n_out) in enumerate(pairwise(widths)):
        params |= _init_linear(rng, f"fc{i}", n_in, n_out)
    return params


def _init_conv(rng: np.random.Generator, name: str, c_in: int, c_out: int, size: int = 3) -> Arrays:
    return {
        f"{name}.w": rng.normal(0, (size**2 * c_in) ** -0.5, (c_out, c_in, size, size)),
        f"{name}.b": rng.normal(0, 0.01, c_out),
    }


def _init_layer_norm(name: str, width: int) -> Arrays:
    return {f"{name}.w": np.ones(width), f"{name}.b": np.zeros(width)}


def _make_labeled_batch(rng: np.random.Generator, classes: int, *shape: int) -> Arrays:
    return {"x": rng.normal(size=shape), "y": rng.integers(0, classes, shape[0])}


def _make_token_batch(rng: np.random.Generator, vocabulary: int, *shape: int) -> Arrays:
    return {key: rng.integers(0, vocabulary, shape) for key in "xy"}


def _build_lstm(
    rng: np.random.Generator, width: int, batch: int, time: int
) -> tuple[Arrays, Arrays]:
    params = {"embed": rng.normal(size=(96, 64)), "hh.w": rng.normal(0, 0.09, (width, 4 * width))}
    params |= _init_linear(rng, "ih", 64, 4 * width) | _init_linear(rng, "head", width, 96)
    return params, _make_token_batch(rng, 96, batch, time)


def _build_gpt(
    rng: np.random.Generator, width: int, batch: int, time: int
) -> tuple[Arrays, Arrays]:
    params = {"embed": rng.normal(size=(256, width)), "position": rng.normal(size=(time, width))}
    for i in range(GPT_LAYERS):
        params |= _init_layer_norm(f"{i}.ln0", width) | _init_layer_norm(f"{i}.ln1", width)
        params |= _init_linear(rng, f"{i}.qkv", width, 3 * width) | _init_linear(
            rng, f"{i}.proj", width, width
        )
        params |= _init_linear(rng, f"{i}.up", width, 4 * width)
        params |= _init_linear(rng, f"{i}.down", 4 * width, width)
    params |= _init_layer_norm("ln", width) | _init_linear(rng, "head", width, 256)
    return params, _make_token_batch(rng, 256, batch, time)


def _build_cnn(
    rng: np.random.Generator, width: int, batch: int, size: int
) -> tuple[Arrays, Arrays]:
    params = _init_conv(rng, "conv0", 1, 32, size) | _init_conv(rng, "conv1", 32, 64, size)
    return params | _init_mlp(rng, 3136, width, 10), _make_labeled_batch(rng, 10, batch, 1, 28, 28)


# The peers' models take only the round sizes. The odd ones show whether speed depends on them.
_BUILDERS: dict[str, Callable[[np.random.Generator], tuple[Arrays, Arrays]]] = {
    "tiny": lambda rng: (_init_mlp(rng, 16, 32, 32, 4), _make_labeled_batch(rng, 4, 32, 16)),
    "tiny-odd": lambda rng: (_init_mlp(rng, 17, 37, 29, 5), _make_labeled_batch(rng, 5, 50, 17)),
    "mlp": lambda rng: (_init_mlp(rng, 784, 256, 128, 10), _make_labeled_batch(rng, 10, 128, 784)),
    "mlp-odd": lambda rng: (
        _init_mlp(rng, 784, 200, 200, 10),
        _make_labeled_batch(rng, 10, 50, 784),
    ),
    "cnn": lambda rng: _build_cnn(rng, 128, 64, 3),
    "cnn-odd": lambda rng: _build_cnn(rng, 200, 50, 5),
    "lstm": lambda rng: _build_lstm(rng, 128, 32, 64),
    "lstm-odd": lambda rng: _build_lstm(rng, 200, 50, 77),
    "gpt": lambda rng: _build_gpt(rng, 128, 8, 128),
    "gpt-odd": lambda rng: _build_gpt(rng, 200, 13, 77),
    "pinn": lambda rng: (_init_mlp(rng, 2, 64, 64, 64, 1), {"x": rng.uniform(-1, 1, (2048, 2))}),
    "pinn-odd": lambda rng: (
        _init_mlp(rng, 2, 50, 50, 50, 1),
        {"x": rng.uniform(-1, 1, (2003, 2))},
    ),
}

NAMES = ["tiny", "mlp", "cnn", "lstm", "gpt", "pinn"]


def load_workload(name: str) -> tuple[Arrays, Arrays]:
    """Returns the initial parameters and the batch; floats are f64 in pinn and f32 elsewhere."""
    float_dtype = np.float64 if name.startswith("pinn") else np.float32
    params, batch = (
        {key: a.astype(float_dtype) if a.dtype.kind == "f" else a for key, a in group.items()}
        for group in _BUILDERS[name](np.random.default_rng(0))
    )
    return params, batch


def get_named_tensors(name: str) -> Arrays:
    """Returns the parameters and the batch, keyed by their names in a workload's file."""
    params, batch = load_workload(name)
    named = {f"param/{key}": a for key, a in params.items()}
    return named | {f"batch/{key}": a for key, a in batch.items()}
