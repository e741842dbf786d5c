"""Benchmark training steps against PyTorch and JAX in alternating rounds. Run from the project root.

    python benches/peers/compare.py [--need MEAN LOWEST] [--chart FILE] [WORKLOAD ...]

It builds the `step` binary of the `benches` package and runs `step FILE.safetensors`, which
trains the model that the file's stem names on the file's `param/*` and `batch/*` tensors, times
it as peers.py does and prints the same JSON line. Its first losses must equal the file's `losses`.
Its `first_step_ms` runs from building the graph to the end of the first step.
The ratio is the fastest peer's best median over the project's best median.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import chart
import numpy as np
import peers
import workloads
from safetensors.numpy import load_file


def run_and_parse_report(command: list[str]) -> dict:
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def build_step_command(file: Path) -> list[str]:
    return ["cargo", "run", "-q", "--release", "-p", "benches", "--bin", "step", "--", str(file)]


def compare_workload(name: str, directory: Path, baselines: list[str], rounds: int) -> float:
    file = directory / f"{name}.safetensors"
    commands = {"ours": build_step_command(file)}
    commands |= {peer: [sys.executable, peers.__file__, "time", peer, name] for peer in baselines}
    runs = [
        {framework: run_and_parse_report(command) for framework, command in commands.items()}
        for _ in range(rounds)
    ]
    best = {
        framework: min((run[framework] for run in runs), key=lambda r: r["step_us"])
        for framework in commands
    }
    expected, tolerance = load_file(file)["losses"], 1e-8 if name == "pinn" else 2e-4
    for actual in (run["ours"]["losses"] for run in runs):
        if len(actual) != len(expected) or not np.allclose(actual, expected, tolerance, 0):
            sys.exit(f"{name}: losses {actual} differ from the reference {expected}")
    ratio = min(best[peer]["step_us"] for peer in baselines) / best["ours"]["step_us"]
    cell = "{0} {step_us:.0f} us, first {first_step_ms:.0f} ms, {peak_rss_mib} MiB"
    cells = (cell.format(framework, **fastest) for framework, fastest in best.items())
    print(f"{name}: {ratio:.2f}x | " + " | ".join(cells), flush=True)
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=workloads.NAMES)
    parser.add_argument("--peers", default="torch,jax", help="also: torch-compile")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--need", type=float, nargs=2, default=[0, 0], help="minimum mean and lowest speedup"
    )
    parser.add_argument("--chart", type=Path, help="plot the speedups to this SVG file")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, peers.__file__, "export", directory], check=True)
        ratios = [
            compare_workload(n, Path(directory), args.peers.split(","), args.rounds)
            for n in args.names
        ]
    if args.chart:
        args.chart.write_text(chart.render_bar_chart(dict(zip(args.names, ratios, strict=True))))
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x of the fastest peer")
    return int(mean < args.need[0] or min(ratios) < args.need[1])


if __name__ == "__main__":
    sys.exit(main())
