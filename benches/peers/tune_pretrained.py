"""Benchmark fine-tuning against transformers, in time and memory. Run from the project root.

    python benches/peers/tune_pretrained.py [--steps N] [--rounds N] [MODEL ...]

Each side trains all weights with Adam on the same batch, with dropout, in its own process. The
ratio is transformers' best median step time over ours. The losses differ only through dropout.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

LEARNING_RATE = 2e-5
BATCH_SIZE, TOKEN_COUNT, IMAGE_SIDE = 16, 128, 224
MODELS = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "resnet50": "microsoft/resnet-50",
}
COMMAND = ["cargo", "run", "-q", "--release", "-p", "benches", "--features", "pretrained"]
COMMAND += ["--bin", "tune_pretrained", "--"]


def create_batch(name: str) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=BATCH_SIZE)
    if name == "resnet50":
        images = rng.standard_normal((BATCH_SIZE, 3, IMAGE_SIDE, IMAGE_SIDE), dtype=np.float32)
        return {"pixel_values": images, "labels": labels}
    lengths = rng.integers(TOKEN_COUNT // 2, TOKEN_COUNT + 1, size=(BATCH_SIZE, 1))
    mask = (np.arange(TOKEN_COUNT) < lengths).astype(np.int64)
    tokens = rng.integers(1000, 20000, size=mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def measure_transformers(hub_name: str, batch_path: str, steps: int) -> dict[str, Any]:
    # Only the measured process imports these.
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    class_name = transformers.AutoConfig.from_pretrained(hub_name).architectures[0]
    model = getattr(transformers, class_name).from_pretrained(hub_name, dtype=torch.float32).train()
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    batch = {name: torch.from_numpy(array) for name, array in np.load(batch_path).items()}
    losses, times = [], []
    for _ in range(steps + 1):
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "first_step_ms": times[0] * 1e3,
        "step_ms": statistics.median(times[1:]) * 1e3,
        "peak_rss_mib": int(kibibytes) // 1024,
        "losses": losses,
    }


def compare_model(name: str, commands: dict[str, list[str]], steps: int, rounds: int) -> None:
    reports: dict[str, list[dict[str, Any]]] = {side: [] for side in commands}
    with tempfile.TemporaryDirectory() as directory:
        batch_path = str(Path(directory) / "batch.npz")
        np.savez(batch_path, **create_batch(name))
        for _ in range(rounds):
            for side, command in commands.items():
                arguments = [*command, MODELS[name], batch_path, "--steps", str(steps)]
                output = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True)
                reports[side].append(json.loads(output.stdout.splitlines()[-1]))
    best = {side: min(runs, key=lambda run: run["step_ms"]) for side, runs in reports.items()}
    print(f"{name}: {best['transformers']['step_ms'] / best['ours']['step_ms']:.2f}x")
    for side, report in best.items():
        cell = "{step_ms:.0f} ms, first {first_step_ms:.0f} ms, {peak_rss_mib} MiB".format(**report)
        first_loss, *_, last_loss = report["losses"]
        print(f"  {side}: {cell}, loss {first_loss:.3f} to {last_loss:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--binary", nargs=1, help="run this instead of the `benches` package")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        hub_name, batch_path = args.peer
        print(json.dumps(measure_transformers(hub_name, batch_path, args.steps)))
        return
    commands = {
        "ours": args.binary or COMMAND,
        "transformers": [sys.executable, __file__, "--peer"],
    }
    for name in args.names:
        compare_model(name, commands, args.steps, args.rounds)


if __name__ == "__main__":
    main()
