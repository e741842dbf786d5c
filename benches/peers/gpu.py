"""Check and time the CUDA backend on a real GPU, in under nine minutes.

    cargo xtask cuda --bundle BUNDLE                on any machine with Rust
    python benches/peers/gpu.py BUNDLE [STAGE ...]  on the GPU host, with PyTorch and JAX for CUDA

suite      the graph crate's tests
sanitizer  the device tests under compute-sanitizer's memcheck and racecheck
models     small versions of the large models in bf16, against the CPU
small      eight model families in f32, beside PyTorch and JAX
large      GPT-2, a Llama, ResNet-50 and ViT in bf16, beside PyTorch
decoding   a Llama of 1.2 billion parameters in bf16, against the memory bandwidth

By default all stages run. The first three measure nothing, so they run concurrently.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Command = list[str | Path]

HERE = Path(__file__).resolve().parent
CHECK_STAGES, CHECK_TIMEOUT_SECONDS = ("suite", "sanitizer", "models"), 140
TIMED_STAGE_TIMEOUT_SECONDS = {"small": 230, "large": 135, "decoding": 30}
GRAPH_SEEDS = "0..12"  # NVRTC compiles the kernels of each random graph.
MAX_PRINTED_CHARACTERS = 6000


def list_commands(stage: str, bundle: Path) -> list[Command]:
    sanitize: Command = ["compute-sanitizer", "--error-exitcode=1"]
    compare: Command = [sys.executable, HERE / "families/compare_gpu.py", bundle / "families"]
    commands: dict[str, list[Command]] = {
        "suite": [[bundle / "suite", "--quiet"]],
        "sanitizer": [
            [*sanitize, f"--tool={tool}", bundle / "suite", "--quiet", "devices::"]
            for tool in ("memcheck", "racecheck")
        ],
        "models": [[bundle / "check_models"]],
        "small": [[*compare, "small", "--need", "2", "1"]],
        "large": [[*compare, "large", "--precision", "bf16", "--need", "1.1", "0.9"]],
        "decoding": [[sys.executable, HERE / "gpu_decoding.py", bundle / "generation"]],
    }
    return commands[stage]


def build_cuda_environment() -> dict[str, str]:
    """Adds the CUDA libraries of PyTorch's wheels to the path, so that no toolkit is needed."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    directories = [str(directory) for root in roots for directory in Path(root).glob("*/lib")]
    path = os.pathsep.join([*directories, os.environ.get("LD_LIBRARY_PATH", "")])
    return os.environ | {"LD_LIBRARY_PATH": path, "TENSOR_DEVICE": "cuda", "GRAPH_SEEDS": GRAPH_SEEDS}


def run_command(stage: str, command: Command, timeout_seconds: int) -> bool:
    """Prints the command's output, and returns whether it succeeded in time."""
    start = time.monotonic()
    try:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=build_cuda_environment(),
            process_group=0,
        )
    except OSError as error:
        print(f"== {stage}: FAILED to start: {error}", flush=True)
        return False
    try:
        output, _ = process.communicate(timeout=timeout_seconds)
        verdict = f"FAILED with status {process.returncode}" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        verdict = "FAILED by timeout"
        os.killpg(process.pid, signal.SIGKILL)
        output, _ = process.communicate()
    heading = f"== {stage}: {verdict} after {time.monotonic() - start:.0f} s"
    print(f"{heading}\n{output[-MAX_PRINTED_CHARACTERS:]}", flush=True)
    return verdict == "passed"


def main() -> int:
    all_stages = [*CHECK_STAGES, *TIMED_STAGE_TIMEOUT_SECONDS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    arguments = parser.parse_args()
    bundle, stages = arguments.bundle.resolve(), arguments.stages or all_stages
    if unknown := [stage for stage in stages if stage not in all_stages]:
        parser.error(f"STAGE must be one of {all_stages}, got {unknown}")
    with ThreadPoolExecutor() as pool:
        checks = [
            pool.submit(run_command, stage, command, CHECK_TIMEOUT_SECONDS)
            for stage in stages
            if stage in CHECK_STAGES
            for command in list_commands(stage, bundle)
        ]
    results = [check.result() for check in checks]
    results += [
        run_command(stage, command, TIMED_STAGE_TIMEOUT_SECONDS[stage])
        for stage in stages
        if stage not in CHECK_STAGES
        for command in list_commands(stage, bundle)
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
