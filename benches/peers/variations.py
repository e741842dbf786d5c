"""Benchmark the training workloads under varied conditions. Run from the project root.

    python benches/peers/variations.py [--rounds N] [WORKLOAD ...]

It prints a table: each workload unchanged, restricted to AVX2, on one thread, with odd sizes, and
concurrently with a second process. Each figure is the best mean of the rounds, because a median
would hide the stalls caused by core contention.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import workloads
from compare import build_step_command
from safetensors.numpy import save_file


def count_step_flops(name: str) -> float:
    """Returns twice the multiply-adds in one step's matmuls and convolutions, unoptimized."""
    params, batch = workloads.load_workload(name)
    x = batch["x"]
    rows = x.size if x.dtype.kind == "i" else len(x)
    weights = {key: a.size for key, a in params.items() if key.endswith(".w") and a.ndim > 1}
    pixels = {"conv0.w": 28 * 28, "conv1.w": 14 * 14}
    forward = {key: 2 * rows * size * pixels.get(key, 1) for key, size in weights.items()}
    if name.startswith("pinn"):
        # Two derivatives turn each matmul into four, and the backward pass triples those.
        return 12 * sum(forward.values())
    attention = 0
    if name.startswith("gpt"):
        attention = workloads.GPT_LAYERS * 2 * rows * x.shape[1] * params["embed"].shape[1]
    # The first layer needs no gradient of its input, unless that is an embedding.
    skipped = 0 if "embed" in params else next(iter(forward.values()))
    return 3 * (sum(forward.values()) + attention) - skipped


def measure_step_us(file: Path, copies: int = 1, **environment: str) -> float:
    """Returns the mean step time of the slowest of `copies` concurrent processes."""
    command, env = build_step_command(file), os.environ | environment
    running = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for _ in range(copies)]
    return max(json.loads(process.communicate()[0])["mean_step_us"] for process in running)


def measure_table_row(name: str, directory: Path, rounds: int) -> str:
    file, odd_file = (directory / f"{stem}.safetensors" for stem in (name, f"{name}-odd"))
    for path in (file, odd_file):
        save_file(workloads.get_named_tensors(path.stem), path)
    runs = [
        (
            measure_step_us(file),
            measure_step_us(odd_file),
            measure_step_us(file, TENSOR_SIMD="avx2"),
            measure_step_us(file, TENSOR_THREADS="1"),
            measure_step_us(file, copies=2),
        )
        for _ in range(rounds)
    ]
    baseline, odd, avx2, single_thread, contended = (
        min(times) for times in zip(*runs, strict=True)
    )
    gflops, odd_gflops = (
        count_step_flops(name) / baseline / 1e3,
        count_step_flops(f"{name}-odd") / odd / 1e3,
    )
    slowdowns = " | ".join(f"{time / baseline:.2f}x" for time in (avx2, single_thread, contended))
    return f"| {name} | {gflops:.0f} | {odd_gflops:.0f} ({odd_gflops / gflops:.0%}) | {slowdowns} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=workloads.NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| workload | GFLOP/s | odd sizes | time with AVX2 | on one thread | two at once |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for name in args.names:
            print(measure_table_row(name, Path(directory), args.rounds), flush=True)


if __name__ == "__main__":
    main()
