"""Benchmark the ODE solvers, in f64, against diffrax. Run from the project root.

    python benches/peers/ode.py [--need MEAN LOWEST] [PROGRAM ...]

Both sides have the same tolerances, and use Dopri5 for Van der Pol. For Robertson's stiff problem,
ours uses Rodas4 and diffrax Kvaerno5. The options are those of science.py.
"""

import sys
from collections.abc import Callable
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import science
from jax import Array
from numpy.random import Generator
from science_programs import Case, Program

BATCH_SIZE = 1000
# The solvers take different steps, so they agree only to within their global errors.
TOLERANCE = 1e-4

Solver = Callable[[Array, Array], Array]


def integrate(
    derivative: Callable[[Array], Array],
    method: diffrax.AbstractSolver,
    absolute_tolerance: float,
    start: Array,
    times: Array,
) -> Array:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _time, state, _args: derivative(state)),
        method,
        times[0],
        times[-1],
        None,
        start,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=absolute_tolerance),
    ).ys


def solve_van_der_pol(parameters: Array, times: Array) -> Array:
    def derivative(state: Array) -> Array:
        position, velocity = state
        return jnp.stack([velocity, parameters[0] * (1 - position**2) * velocity - position])

    return integrate(derivative, diffrax.Dopri5(), 1e-8, jnp.stack([parameters[1], 0.0]), times)


def solve_robertson(rates: Array, times: Array) -> Array:
    def derivative(state: Array) -> Array:
        a, b, c = state
        forward, conversion = rates[0] * a - rates[2] * b * c, rates[1] * b**2
        return jnp.stack([-forward, forward - conversion, conversion])

    return integrate(derivative, diffrax.Kvaerno5(), 1e-10, jnp.eye(3)[0], times)


def build_case(
    solve: Solver, center: list[float], times: np.ndarray, is_batch: bool, rng: Generator
) -> Case:
    """Draws the parameters within 25% of `center`."""
    shape = (BATCH_SIZE, len(center)) if is_batch else (len(center),)
    inputs = {"parameters": center * rng.uniform(0.75, 1.25, shape), "times": times}
    return jax.vmap(solve, (0, None)) if is_batch else solve, inputs


def build_van_der_pol(is_batch: bool, rng: Generator) -> Case:
    return build_case(solve_van_der_pol, [1.5, 2.0], np.linspace(0, 20, 50), is_batch, rng)


def build_van_der_pol_gradient(is_batch: bool, rng: Generator) -> Case:
    solve, inputs = build_van_der_pol(is_batch, rng)
    return jax.value_and_grad(lambda *arrays: jnp.square(jnp.asarray(solve(*arrays))).sum()), inputs


def build_robertson(is_batch: bool, rng: Generator) -> Case:
    times = np.concatenate([[0], np.logspace(-4, 5, 10)])
    return build_case(solve_robertson, [0.04, 3e7, 1e4], times, is_batch, rng)


PROGRAMS: dict[str, Program] = {
    name + suffix: partial(build, is_batch)
    for name, build in [
        ("van_der_pol", build_van_der_pol),
        ("van_der_pol_gradient", build_van_der_pol_gradient),
        ("robertson", build_robertson),
    ]
    for suffix, is_batch in [("", False), ("_batch", True)]
}

if __name__ == "__main__":
    sys.exit(science.main(PROGRAMS, science.SCIENCE_COMMAND, TOLERANCE))
