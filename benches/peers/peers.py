"""Export the workloads, or time one peer on one of them.

peers.py export DIR            writes DIR/<workload>.safetensors
peers.py time PEER WORKLOAD    prints one JSON line; PEER is torch, torch-compile or jax
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import workloads

WARMUP_SECONDS, TIMED_SECONDS, MIN_TIMED_STEPS = 0.5, 1.5, 10


def make_step(peer: str, name: str) -> Callable[[], float]:
    if peer == "jax":
        import jax_peer

        return jax_peer.make_step(name)
    import torch_peer

    return torch_peer.make_step(name, {"torch": False, "torch-compile": True}[peer])


def export_workloads(directory: Path) -> None:
    from safetensors.numpy import save_file

    directory.mkdir(parents=True, exist_ok=True)
    for name in workloads.NAMES:
        step, tensors = make_step("torch", name), workloads.get_named_tensors(name)
        tensors["losses"] = np.array([step() for _ in range(workloads.CHECKED_STEPS)])
        save_file(tensors, directory / f"{name}.safetensors")


def time_steps(step: Callable[[], float], min_seconds: float) -> tuple[list[float], list[float]]:
    losses: list[float] = []
    seconds: list[float] = []
    end = time.perf_counter() + min_seconds
    while len(seconds) < MIN_TIMED_STEPS or time.perf_counter() < end:
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def read_peak_rss_mib() -> int:
    """Reads VmHWM, because getrusage's peak is inherited from the parent across exec."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def measure_peer(peer: str, name: str) -> None:
    step = make_step(peer, name)
    losses, warmup = time_steps(step, WARMUP_SECONDS)
    _, timed = time_steps(step, TIMED_SECONDS)
    report = {
        "step_us": round(statistics.median(timed) * 1e6, 1),
        "first_step_ms": round(warmup[0] * 1e3, 1),
        "peak_rss_mib": read_peak_rss_mib(),
        "losses": losses[: workloads.CHECKED_STEPS],
    }
    print(json.dumps({"peer": peer, "workload": name} | report))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", directory]:
            export_workloads(Path(directory))
        case ["time", peer, name]:
            measure_peer(peer, name)
        case _:
            sys.exit(__doc__)
