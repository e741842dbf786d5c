"""Compare imported models with ONNX Runtime, in outputs and speed. Run from the project root.

It downloads all-MiniLM-L6-v2 and exports a ResNet-18 and a MobileNet with random weights from
PyTorch, unless DIRECTORY already has them. It needs huggingface_hub, onnx, onnxruntime and torch.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

CASES = {
    "minilm-1x16": (1, 16),
    "minilm-1x128": (1, 128),
    "minilm-16x64": (16, 64),
    "resnet18-1": (1, 3, 224, 224),
    "mobilenet-1": (1, 3, 224, 224),
}
TOLERANCE = 1e-4
TIMED_SECONDS = 2.0
Arrays = dict[str, np.ndarray]


def fetch_minilm(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def make_conv_batch_norm(
    inputs: int, outputs: int, size: int, stride: int, groups: int = 1
) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.bias, std=0.1)
    return nn.Sequential(layer, norm)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = make_conv_batch_norm(inputs, outputs, 3, stride)
        self.second = make_conv_batch_norm(outputs, outputs, 3, 1)
        self.shortcut = (
            make_conv_batch_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def export_resnet18(path: Path) -> None:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [make_conv_batch_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    export_classifier([*stem, *map(Block, widths, widths[1:])], 512, path)


def export_mobilenet(path: Path) -> None:
    """Exports MobileNet v1, which alternates depthwise and 1 x 1 convolutions."""
    widths = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]
    layers = [make_conv_batch_norm(3, 32, 3, 2), nn.ReLU()]
    for inputs, outputs in pairwise(widths):
        stride = outputs // inputs if inputs > 32 else 1
        layers += [make_conv_batch_norm(inputs, inputs, 3, stride, groups=inputs), nn.ReLU()]
        layers += [make_conv_batch_norm(inputs, outputs, 1, 1), nn.ReLU()]
    export_classifier(layers, 1024, path)


def export_classifier(layers: list[nn.Module], width: int, path: Path) -> None:
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    torch.onnx.export(
        nn.Sequential(*layers, *head).eval(),
        (torch.zeros(1, 3, 224, 224),),
        path,
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}},
        dynamo=False,
    )


def make_inputs(model: str, shape: tuple[int, ...]) -> Arrays:
    rng = np.random.default_rng(0)
    if model != "minilm":
        return {"images": rng.standard_normal(shape, np.float32)}
    # Each row after the first has more padding.
    mask = np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None]
    return {
        "input_ids": rng.integers(1000, 30000, shape),
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }


def run_onnx_runtime(model: Path, inputs: Arrays) -> tuple[np.ndarray, float]:
    """Returns the first output and the median time in ms. The session's threads exit on return."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    session = onnxruntime.InferenceSession(model, options)
    output = session.run(None, inputs)[0]
    times, end = [], time.perf_counter() + TIMED_SECONDS
    while (start := time.perf_counter()) < end:
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return output, statistics.median(times) * 1e3


def run_our_binary(model: Path, inputs: Path) -> tuple[np.ndarray, float]:
    outputs = inputs.with_suffix(".out.npz")
    command = ["target/release/examples/run_onnx", model, inputs, outputs, "--named", "--time"]
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return next(iter(np.load(outputs).values())), float(result.stdout.split()[-1])


def compare_case(directory: Path, case: str, rounds: int) -> bool:
    name = case.split("-")[0]
    model, inputs = directory / f"{name}.onnx", directory / f"{case}.npz"
    if not model.exists():
        torch.manual_seed(0)
        exporters = {
            "minilm": fetch_minilm,
            "resnet18": export_resnet18,
            "mobilenet": export_mobilenet,
        }
        exporters[name](model)
    arrays = make_inputs(name, CASES[case])
    np.savez(inputs, **arrays)
    runs = [(run_our_binary(model, inputs), run_onnx_runtime(model, arrays)) for _ in range(rounds)]
    (actual, _), (expected, _) = runs[0]
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    our_ms, runtime_ms = (min(run[side][1] for run in runs) for side in (0, 1))
    print(
        f"{case}: {our_ms:.2f} ms, ONNX Runtime {runtime_ms:.2f} ms, "
        f"{runtime_ms / our_ms:.2f}x its speed, error {error:.1e}",
        flush=True,
    )
    return bool(actual.shape == expected.shape and error <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the models and their inputs are kept")
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    build = "cargo build -q --release --features onnx --example run_onnx"
    subprocess.run(build.split(), check=True)
    matches = [
        compare_case(arguments.directory, c, arguments.rounds) for c in arguments.cases or CASES
    ]
    return not all(matches)


if __name__ == "__main__":
    sys.exit(main())
