"""Benchmark curve fits, likelihoods, spectral methods and Krylov solvers against JAX.

    python benches/peers/science_applications.py [--need MEAN LOWEST] [PROGRAM ...]

Run it from the project root. The options are those of science.py.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import science
from jax import Array, lax, value_and_grad
from jax.experimental.sparse import BCOO
from jax.scipy.sparse.linalg import gmres
from numpy.random import Generator
from science_programs import Case, Program, random_uniform


def fit_peaks(rng: Generator) -> Case:
    def fit_spectrum(spectrum: Array, grid: Array, guess: Array) -> Array:
        def compute_residuals(p: Array) -> Array:
            return p[0] * jnp.exp(-0.5 * ((grid - p[1]) / p[2]) ** 2) + p[3] - spectrum

        def step(state: tuple) -> tuple:
            """One Levenberg-Marquardt iteration, since JAX has no such solver."""
            p, damping, _ = state
            r, jacobian = compute_residuals(p), jax.jacfwd(compute_residuals)(p)
            normal = jacobian.T @ jacobian
            delta = jnp.linalg.solve(normal + damping * jnp.diag(jnp.diag(normal)), jacobian.T @ r)
            accepted = (compute_residuals(p - delta) ** 2).sum() < r @ r
            damping = damping * jnp.where(accepted, 0.1, 10.0)
            return jnp.where(accepted, p - delta, p), damping, abs(delta).max()

        return lax.while_loop(lambda state: state[2] > 1e-8, step, (guess, 1e-3, 1.0))[0]

    grid, guess = np.linspace(-5, 5, 100), np.array([2.0, 0.0, 1.0, 0.5])
    height, center, width, background = guess[:, None, None] + 0.3 * random_uniform(rng, 4, 500, 1)
    spectra = height * np.exp(-0.5 * ((grid - center) / width) ** 2) + background
    return jax.vmap(fit_spectrum, (0, None, None)), {
        "spectra": spectra + rng.normal(0, 0.02, spectra.shape),
        "grid": grid,
        "guess": guess,
    }


def solve_kepler(rng: Generator) -> Case:
    def compute_velocity(mean: Array, e: Array) -> Array:
        def compute_residual(anomaly: Array) -> Array:
            return anomaly - e * jnp.sin(anomaly) - mean

        anomaly = lax.while_loop(
            lambda s: abs(compute_residual(s)) > 1e-12,
            lambda s: s - compute_residual(s) / (1 - e * jnp.cos(s)),
            mean + e * jnp.sin(mean),
        )
        return (jnp.cos(anomaly) - e) / (1 - e * jnp.cos(anomaly)) + e

    def differentiate_velocity(mean: Array, e: Array) -> tuple:
        return jax.jvp(lambda e: compute_velocity(mean, e), (e,), (jnp.ones_like(e),))

    return jax.vmap(differentiate_velocity), {
        "mean_anomaly": rng.uniform(0, 2 * np.pi, 20_000),
        "eccentricity": rng.uniform(0, 0.9, 20_000),
    }


def differentiate_hmm(rng: Generator) -> Case:
    def compute_likelihood(logits: Array, means: Array, sequences: Array) -> Array:
        transition = jax.nn.log_softmax(logits, 1)

        def step(alpha: Array, y: Array) -> tuple:
            return jax.nn.logsumexp(alpha[:, None] + transition, 0) - 0.5 * (y - means) ** 2, None

        def filter_sequence(sequence: Array) -> Array:
            return jax.nn.logsumexp(lax.scan(step, jnp.zeros_like(means), sequence)[0])

        return jax.vmap(filter_sequence)(sequences).sum()

    return value_and_grad(compute_likelihood, (0, 1)), {
        "logits": random_uniform(rng, 10, 10),
        "means": np.linspace(-2, 2, 10),
        "sequences": rng.normal(size=(16, 500)),
    }


def advect_vorticity(rng: Generator) -> Case:
    size, time_step = 64, 0.01

    def compute_enstrophy(vorticity: Array) -> Array:
        frequencies = jnp.fft.fftfreq(size, 1 / size), jnp.fft.rfftfreq(size, 1 / size)
        kx, ky = jnp.meshgrid(*frequencies, indexing="ij")
        k2, dx, dy = kx**2 + ky**2, 1j * kx, 1j * ky
        inverse_laplacian = 1 / jnp.maximum(k2, 1)
        decay = jnp.exp(-1e-2 * time_step * k2) * (k2 < 441)
        to_grid = jnp.fft.irfft2

        def step(w: Array, _: None) -> tuple:
            stream = w * inverse_laplacian
            advection = to_grid(dy * stream) * to_grid(dx * w)
            advection -= to_grid(dx * stream) * to_grid(dy * w)
            return decay * (w - time_step * jnp.fft.rfft2(advection)), None

        return (to_grid(lax.scan(step, jnp.fft.rfft2(vorticity), length=30)[0]) ** 2).mean()

    return value_and_grad(compute_enstrophy), {"vorticity": 10 * random_uniform(rng, size, size)}


def iterate_lanczos(rng: Generator) -> Case:
    spin_count = 13
    states = np.arange(2**spin_count)

    def compute_energy(rows: Array, columns: Array, values: Array, start: Array) -> Array:
        hamiltonian = BCOO((values, jnp.stack([rows, columns], 1)), shape=(len(states),) * 2)

        def step(state: tuple, _: None) -> tuple:
            v, previous, beta = state
            w = hamiltonian @ v - beta * previous
            alpha = w @ v
            w -= alpha * v
            beta = jnp.linalg.norm(w)
            return (w / beta, v, beta), (alpha, beta)

        first = start / jnp.linalg.norm(start)
        _, (alpha, beta) = lax.scan(step, (first, jnp.zeros_like(first), 0.0), length=60)
        upper = jnp.diag(beta[:-1], 1)
        return jnp.linalg.eigvalsh(jnp.diag(alpha) + upper + upper.T)[0]

    # The transverse-field Ising chain: a diagonal coupling, and one entry for each spin flip.
    spins = 2.0 * (states[:, None] >> np.arange(spin_count) & 1) - 1
    coupling = (spins * np.roll(spins, 1, 1)).sum(1)
    return compute_energy, {
        "rows": np.repeat(states, spin_count + 1),
        "columns": np.c_[states, states[:, None] ^ 1 << np.arange(spin_count)].ravel(),
        "values": -np.c_[coupling, np.ones_like(spins)].ravel(),
        "start": rng.random(len(states)),
    }


def compute_bands(rng: Generator) -> Case:
    def compute_energy(hopping: Array, onsite: Array, momenta: Array) -> Array:
        def compute_levels(k: Array) -> Array:
            forward = hopping * jnp.exp(1j * k)
            return jnp.linalg.eigvalsh(onsite + onsite.T + forward + forward.T.conj())

        return jax.vmap(compute_levels)(momenta)[:, :6].mean()

    return value_and_grad(compute_energy), {
        "hopping": random_uniform(rng, 12, 12),
        "onsite": random_uniform(rng, 12, 12),
        "momenta": np.linspace(-np.pi, np.pi, 400),
    }


def decompose_tensor(rng: Generator) -> Case:
    def compute_factors(data: Array, factors: Array) -> tuple:
        def update_factor(subscripts: str, p: Array, q: Array) -> Array:
            return jnp.linalg.solve((p.T @ p) * (q.T @ q), jnp.einsum(subscripts, data, p, q)).T

        def step(factors: tuple, _: None) -> tuple:
            a = update_factor("ijk,jr,kr->ri", factors[1], factors[2])
            b = update_factor("ijk,ir,kr->rj", a, factors[2])
            return (a, b, update_factor("ijk,ir,jr->rk", a, b)), None

        return lax.scan(step, tuple(factors), length=30)[0]

    return compute_factors, {
        "data": random_uniform(rng, 32, 32, 32),
        "factors": random_uniform(rng, 3, 32, 16),
    }


def solve_transport(rng: Generator) -> Case:
    def compute_loss(absorption: Array, source: Array) -> Array:
        def apply_operator(u: Array) -> Array:
            neighbors = sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1))
            return (4 + absorption) * u - neighbors + 0.5 * (u - jnp.roll(u, 1, 0))

        return (gmres(apply_operator, source, tol=1e-10, restart=30)[0] ** 2).sum()

    return value_and_grad(compute_loss), {
        "absorption": rng.uniform(0.1, 0.3, (32, 32)),
        "source": rng.random((32, 32)),
    }


FUNCTIONS = (
    fit_peaks,
    solve_kepler,
    differentiate_hmm,
    advect_vorticity,
    iterate_lanczos,
    compute_bands,
    decompose_tensor,
    solve_transport,
)
PROGRAMS: dict[str, Program] = {function.__name__: function for function in FUNCTIONS}

if __name__ == "__main__":
    sys.exit(science.main(PROGRAMS, science.SCIENCE_COMMAND))
