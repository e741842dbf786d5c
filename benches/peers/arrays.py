"""Benchmark tensor ops on a million f64 values against NumPy. Run from the project root.

    python benches/peers/arrays.py [OPERATION ...]

The `arrays` binary's results must match NumPy's. The ratio is NumPy's best median over ours.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import measure_median_ms

ARRAYS_COMMAND = ["cargo", "run", "-q", "--release", "-p", "benches", "--bin", "arrays", "--"]
SIDE = 1000
OPERATIONS: dict[str, Callable[[np.ndarray, np.ndarray], object]] = {
    "add": lambda x, y: x + y,
    "exp": lambda x, _: np.exp(x),
    "log": lambda _, y: np.log(y),
    "sin": lambda x, _: np.sin(x),
    "tanh": lambda x, _: np.tanh(x),
    "atan": lambda x, _: np.arctan(x),
    "atan2": lambda x, y: np.arctan2(x, y),
    "pow": lambda x, y: y**x,
    "pow_number": lambda _, y: y**1.7,
    "sum": lambda x, _: x.sum(),
    "std": lambda x, _: x.std(),
    "cumsum": lambda x, _: x.cumsum(),
    "argmax": lambda x, _: x.argmax(),
    "sort": lambda x, _: np.sort(x),
    "argsort": lambda x, _: np.argsort(x),
    "eigh": lambda x, _: np.linalg.eigh(x)[0],
}


def compare_operation(name: str, command: list[str], rounds: int, directory: Path) -> float:
    """Prints an operation's row and returns its ratio."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=SIDE * SIDE), rng.uniform(0.1, 10, SIDE * SIDE)
    if name == "eigh":
        x = x.reshape(SIDE, SIDE) + x.reshape(SIDE, SIDE).T
    inputs, output = directory / "in.npz", directory / "out.npz"
    np.savez(inputs, x=x, y=y)
    our_times, numpy_times = [], []
    for _ in range(rounds):
        our_times.append(float(subprocess.check_output([*command, name, inputs, output])))
        numpy_times.append(measure_median_ms(lambda: OPERATIONS[name](x, y)))
    np.testing.assert_allclose(np.load(output)["out"], OPERATIONS[name](x, y), rtol=1e-9, atol=1e-9)
    ratio = min(numpy_times) / min(our_times)
    print(
        f"{name}: {ratio:.2f}x | ours {min(our_times):.2f} ms | numpy {min(numpy_times):.2f} ms",
        flush=True,
    )
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATIONS), metavar="OPERATION")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--binary", nargs=1, help="run this instead of the `benches` package")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        ratios = [
            compare_operation(name, args.binary or ARRAYS_COMMAND, args.rounds, Path(directory))
            for name in args.names
        ]
    print(
        f"geometric mean {np.exp(np.log(ratios).mean()):.2f}x, lowest {min(ratios):.2f}x of NumPy"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
