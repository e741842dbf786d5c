"""Check that ONNX Runtime agrees on exported models. Run it from the project root.

    onnx_exports.py [WORKLOAD.safetensors ...]

It checks the export of the fine_tune example, and for each workload those of its model and of its
whole training step. It needs onnx and onnxruntime.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

TOLERANCE = 1e-4
# Adam amplifies rounding errors in a mathematically zero gradient, such as that of a key bias.
STEP_TOLERANCE = 1e-3


def cargo_run(target: str, *arguments: str) -> None:
    command = ["cargo", "run", "-q", "--release", *target.split(), "--", *arguments]
    subprocess.run(command, check=True)


def check_outputs_match(model: Path) -> bool:
    """Runs `model` and compares outputs. Its .npz file has the inputs and the expected outputs."""
    onnx.checker.check_model(model, full_check=True)
    arrays = np.load(model.with_suffix(".npz"))
    session = onnxruntime.InferenceSession(model)
    results = session.run(None, {value.name: arrays[value.name] for value in session.get_inputs()})
    errors = []
    for value, actual in zip(session.get_outputs(), results, strict=True):
        expected = arrays[value.name]
        error = np.abs(actual - expected).max() / (np.abs(expected).max() or 1)
        errors.append(error if actual.shape == expected.shape else np.inf)
    print(f"{model.stem}: {len(errors)} output(s), largest relative error {np.max(errors):.1e}")
    return bool(np.max(errors) <= (STEP_TOLERANCE if model.stem.endswith("-step") else TOLERANCE))


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        cargo_run("-p tensor-io --features onnx --example fine_tune", f"{directory}/fine_tune.onnx")
        for workload in sys.argv[1:]:
            cargo_run("-p benches --bin export", workload, directory)
        matches = [check_outputs_match(model) for model in sorted(Path(directory).glob("*.onnx"))]
    return not all(matches)


if __name__ == "__main__":
    sys.exit(main())
