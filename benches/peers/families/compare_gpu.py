"""Time training steps on an NVIDIA GPU, beside PyTorch and JAX.

    python benches/peers/families/compare_gpu.py FAMILIES_BINARY [--precision bf16] WORKLOAD...

A WORKLOAD is a model's name, `small` (torch_models.py) or `large` (large_models.py). The peers are
PyTorch with its whole step in a CUDA graph, with and without torch.compile, and JAX for the small
models. In bf16 PyTorch uses autocast. All start from the same weights, and their first losses must
match PyTorch's. The ratio is the fastest peer's time for one of many queued steps, over ours.

The peers compile concurrently, each in its own process, and are then timed one after another.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import large_models
import torch
import torch_models
from workload import LEARNING_RATE, Step, Workload

GROUPS = {"small": torch_models.WORKLOADS, "large": large_models.WORKLOADS}
CHECKED_STEPS = 3  # must match the `families` binary
ROUND_COUNT, ROUND_SECONDS = 3, 0.2
TOLERANCES = {"f32": 5e-3, "tf32": 2e-2, "bf16": 5e-2}
MAX_COLD_START_SECONDS, MAX_WARM_START_SECONDS = 10, 2


def create_model(name: str) -> Workload:
    torch.manual_seed(0)
    return (GROUPS["small"] | GROUPS["large"])[name]()


def make_torch_step(model: Workload, is_compiled: bool, precision: str) -> Step:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "f32"
    torch.backends.cudnn.benchmark = True
    model.cuda()
    batch = {key: x.cuda() for key, x in model.batch.items()}
    # Sparse updates synchronize with the host, so a CUDA graph cannot capture them.
    is_captured = not any(getattr(module, "sparse", False) for module in model.modules())
    adam = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True, capturable=True)
    optimizers = [adam] if is_captured else model.make_optimizers()
    compute_loss = torch.compile(model) if is_compiled else model

    def run_step() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, precision == "bf16", cache_enabled=False):
            loss = compute_loss(**batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    captured_losses: list[torch.Tensor] = []

    def replay_step() -> torch.Tensor:
        if captured_losses:
            graph.replay()
            return captured_losses[0]
        with torch.cuda.stream(stream):
            first_loss = run_step()
        with torch.cuda.graph(graph, stream=stream):
            captured_losses.append(run_step())
        return first_loss

    torch.cuda.synchronize()
    return replay_step if is_captured else run_step


def make_jax_step(name: str) -> Step:
    import jax
    import jax_models

    jax.config.update("jax_default_matmul_precision", "highest")
    return jax_models.TRAINERS[name](create_model(name))


def measure_queued_seconds(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        step()
    float(step())
    return (time.perf_counter() - start) / count


def run_worker(step: Step) -> None:
    """Prints a line after the first steps, waits for a line, and prints the report."""
    losses = [float(step()) for _ in range(CHECKED_STEPS)]
    print(flush=True)
    input()
    count = max(3, int(ROUND_SECONDS / measure_queued_seconds(step, 5)))
    seconds = statistics.median(measure_queued_seconds(step, count) for _ in range(ROUND_COUNT))
    print(json.dumps({"losses": losses, "queued_us": seconds * 1e6}), flush=True)
    os._exit(0)  # Tearing down the frameworks takes seconds.


def run_peers(names: list[str], precision: str) -> dict[str, dict[str, dict]]:
    """Returns the report of each peer for each workload."""
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "OMP_NUM_THREADS": "2",
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, (os.cpu_count() or 1) // len(names))),
    }
    workers = {
        (name, peer): subprocess.Popen(
            [sys.executable, __file__, "-", name, "--precision", precision, "--worker", peer],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        for name in names
        for peer in ["torch", "compile"] + ["jax"] * (name in GROUPS["small"])
    }
    ready = [key for key, worker in workers.items() if worker.stdout and worker.stdout.readline()]
    reports: dict[str, dict[str, dict]] = {name: {} for name in names}
    for (name, peer), worker in workers.items():
        output = worker.communicate("\n")[0].strip() if (name, peer) in ready else ""
        failure = {"error": "the process failed"}
        reports[name][peer] = json.loads(output.splitlines()[-1]) if output else failure
    return reports


def run_our_binary(binary: Path, name: str, precision: str) -> dict:
    """Runs a workload with an empty kernel cache, and then times it with a filled one."""
    device = "cuda" if precision == "f32" else f"cuda:{precision}"
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, f"{name}.safetensors")
        create_model(name).save_safetensors(file)
        reports = []
        for flags in (["--check"], []):
            result = subprocess.run(
                [binary, file, "--device", device, *flags],
                capture_output=True,
                text=True,
                env=os.environ | {"TENSOR_CACHE": directory},
                check=False,
            )
            if result.returncode:
                return {"error": f"status {result.returncode}: {result.stderr[-300:]}"}
            reports.append(json.loads(result.stdout.splitlines()[-1]))
    cold, warm = reports
    if cold["losses"] != warm["losses"]:
        return {"error": f"two runs gave the losses {cold['losses']} and {warm['losses']}"}
    return warm | {"start_seconds": [report["first_step_ms"] / 1e3 for report in reports]}


def print_row(name: str, ours: dict, peers: dict[str, dict], tolerance: float) -> float:
    """Returns the ratio, which is NaN if we fail or give other losses than PyTorch."""
    expected = peers["torch"].get("losses", [])

    def is_correct(report: dict) -> bool:
        pairs = zip(report.get("losses", [None]), expected, strict=False)
        return bool(expected) and all(a and math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)

    cells = [
        f"{side} {report['queued_us']:.0f} us"
        if is_correct(report)
        else f"{side} FAILED: {report.get('error') or (report['losses'], expected)}"
        for side, report in ({"ours": ours} | peers).items()
    ]
    peer_times = [report["queued_us"] for report in peers.values() if is_correct(report)]
    ratio = min(peer_times) / ours["queued_us"] if is_correct(ours) and peer_times else math.nan
    print(f"{name}: {ratio:.2f}x | " + " | ".join(cells), flush=True)
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("names", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--precision", choices=list(TOLERANCES), default="f32")
    parser.add_argument("--need", type=float, nargs=2, default=[0, 0], metavar=("MEAN", "LOWEST"))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = [name for word in arguments.names for name in GROUPS.get(word, [word])]
    known_names = [*GROUPS["small"], *GROUPS["large"]]
    if unknown := [name for name in names if name not in known_names]:
        parser.error(f"WORKLOAD must be one of {[*GROUPS, *known_names]}, got {unknown}")
    precision = arguments.precision
    if arguments.worker == "jax":
        run_worker(make_jax_step(names[0]))
    elif arguments.worker:
        is_compiled = arguments.worker == "compile"
        run_worker(make_torch_step(create_model(names[0]), is_compiled, precision))

    ours, starts_in_time = {}, True
    for name in names:
        ours[name] = report = run_our_binary(arguments.binary, name, precision)
        if "error" not in report:
            cold, warm = report["start_seconds"]
            starts_in_time &= cold < MAX_COLD_START_SECONDS and warm < MAX_WARM_START_SECONDS
            first_step = f"first step {cold:.1f} s cold and {warm:.1f} s warm"
            print(f"{name}: {report['queued_us']:.0f} us, {first_step}", flush=True)
    peers = run_peers(names, precision)
    ratios = [print_row(name, ours[name], peers[name], TOLERANCES[precision]) for name in names]
    mean = math.exp(statistics.fmean(map(math.log, ratios)))
    print(f"geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x of the fastest peer")
    is_fast = mean >= arguments.need[0] and min(ratios) >= arguments.need[1]
    return int(not (is_fast and starts_in_time))


if __name__ == "__main__":
    sys.exit(main())
