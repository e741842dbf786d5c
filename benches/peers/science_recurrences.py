"""Benchmark programs with indexed updates, nested loops and small factorizations against JAX.

    python benches/peers/science_recurrences.py [--need MEAN LOWEST] [PROGRAM ...]

Run it from the project root. The options are those of science.py.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import science
from jax import Array, lax, value_and_grad
from numpy.random import Generator
from science_programs import Case, Program, random_uniform


def search_sorted(rng: Generator) -> Case:
    return lambda a, b: jnp.searchsorted(a, b) * 1.0, {
        "a": np.sort(rng.random(2000)),
        "b": np.sort(rng.random(2000)),
    }


def solve_tridiagonal(rng: Generator) -> Case:
    def compute_loss(d: Array, u: Array) -> Array:
        off = jnp.full(200, -1.0)

        def step(u: Array, _: None) -> tuple:
            return (
                lax.linalg.tridiagonal_solve(off.at[0].set(0), d, off.at[-1].set(0), u[:, None])[
                    :, 0
                ],
                None,
            )

        return (lax.scan(step, u, length=100)[0] ** 2).sum()

    return value_and_grad(compute_loss), {
        "d": 2.05 + 0.01 * random_uniform(rng, 200),
        "u": random_uniform(rng, 200),
    }


def update_rows(rng: Generator) -> Case:
    def run(table: Array, indices: Array) -> Array:
        return lax.scan(lambda t, i: (t.at[i].set(jnp.sin(t[i]) + t[0]), None), table, indices)[0]

    return run, {"table": random_uniform(rng, 5000, 8), "indices": rng.integers(5000, size=2000)}


def flip_spins(rng: Generator) -> Case:
    def run(spins: Array, sites: Array, uniforms: Array) -> Array:
        def step(s: Array, row: tuple) -> tuple:
            i, u = row
            change = 2 * s[i] * (s[(i + 1) % 16384] + s[(i + 16383) % 16384])
            return s.at[i].set(jnp.where(u < jnp.exp(-change), -s[i], s[i])), None

        return lax.scan(step, spins, (sites, uniforms))[0]

    return run, {
        "spins": np.sign(random_uniform(rng, 16384)),
        "sites": rng.integers(16384, size=20000),
        "uniforms": rng.random(20000),
    }


def align_series(rng: Generator) -> Case:
    def compute_loss(a: Array, b: Array) -> Array:
        def advance_row(previous: Array, costs: Array) -> tuple:
            def advance_cell(left: Array | float, row: tuple) -> tuple:
                value = row[0] - jax.nn.logsumexp(-jnp.stack([left, row[1], row[2]]))
                return value, value

            return jnp.concatenate(
                [
                    jnp.array([1e9]),
                    lax.scan(advance_cell, 1e9, (costs, previous[1:], previous[:-1]))[1],
                ]
            ), None

        return lax.scan(advance_row, jnp.full(201, 1e9).at[0].set(0), (a[:, None] - b) ** 2)[0][-1]

    return value_and_grad(compute_loss), {
        "a": random_uniform(rng, 200),
        "b": random_uniform(rng, 200),
    }


def iterate_scf(rng: Generator) -> Case:
    def compute_loss(h: Array) -> Array:
        h = h + h.T

        def step(n: Array, _: None) -> tuple:
            w, v = jnp.linalg.eigh(h + jnp.diag(n))
            return 0.5 * n + 0.5 * (v[:, :30] ** 2).sum(1), w[:30].sum()

        return lax.scan(step, jnp.zeros(60), length=15)[1][-1]

    return value_and_grad(compute_loss), {"h": random_uniform(rng, 60, 60)}


def align_points(rng: Generator) -> Case:
    def compute_loss(a: Array) -> Array:
        u, s, vt = jnp.linalg.svd(a, full_matrices=False)
        return ((u @ vt) ** 3).sum() + s.sum()

    return value_and_grad(compute_loss), {"a": random_uniform(rng, 3000, 3, 3)}


def compute_lyapunov(rng: Generator) -> Case:
    def compute_loss(a: Array) -> Array:
        def step(q: Array, m: Array) -> tuple:
            q, r = jnp.linalg.qr(m @ q)
            return q, jnp.log(abs(jnp.diag(r)))

        return (lax.scan(step, jnp.eye(4), a)[1].sum(0) ** 2).sum()

    return value_and_grad(compute_loss), {"a": random_uniform(rng, 1000, 4, 4) + np.eye(4)}


def propagate_pulse(rng: Generator) -> Case:
    def compute_loss(u: Array, re: Array, im: Array) -> Array:
        h = re + 1j * im
        h = h + h.conj().T

        def step(s: Array, u: Array) -> tuple:
            return (
                jax.scipy.linalg.expm(-0.1j * (u * h + jnp.diag(jnp.arange(6.0)))) @ s,
                None,
            )

        return abs(lax.scan(step, jnp.eye(6, dtype=complex)[0], u)[0][1]) ** 2

    return value_and_grad(compute_loss), {
        "u": random_uniform(rng, 200),
        "re": random_uniform(rng, 6, 6),
        "im": random_uniform(rng, 6, 6),
    }


def differentiate_control(rng: Generator) -> Case:
    def compute_loss(x: Array) -> Array:
        def run_item(x: Array) -> Array:

            def step(s: Array, _: None) -> tuple:
                return (
                    lax.cond(s.sum() > 0, lambda: jnp.sin(s) - 0.3 * x, lambda: s * s[::-1] + 0.2),
                    None,
                )

            return jnp.fft.irfft(jnp.fft.rfft(lax.scan(step, x, length=6)[0]) ** 2, 5).max()

        return (jax.vmap(run_item)(x) ** 2).sum()

    return jax.hessian(compute_loss), {"x": random_uniform(rng, 7, 5)}


FUNCTIONS = (
    search_sorted,
    solve_tridiagonal,
    update_rows,
    flip_spins,
    align_series,
    iterate_scf,
    align_points,
    compute_lyapunov,
    propagate_pulse,
    differentiate_control,
)
PROGRAMS: dict[str, Program] = {function.__name__: function for function in FUNCTIONS}

if __name__ == "__main__":
    sys.exit(science.main(PROGRAMS, science.SCIENCE_COMMAND))
