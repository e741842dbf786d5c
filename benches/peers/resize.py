"""Benchmark resizing a u8 image from 375 x 500 to 224 x 224 against PyTorch. Run from the project root.

    python benches/peers/resize.py

Both sides use an antialiased bilinear filter. PyTorch's weights have fewer bits, so a pixel may differ by 1.
"""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import measure_median_ms

COMMAND = ["cargo", "run", "-q", "--release", "-p", "benches", "--bin", "resize", "--"]
ROUNDS = 3


def compare_layout(command: list[str], is_channels_last: bool, directory: Path) -> None:
    image = np.random.default_rng(0).integers(256, size=(3, 375, 500), dtype=np.uint8)
    input_path, output_path = directory / "in.npy", directory / "out.npy"
    np.save(input_path, image)
    command = [*command, str(input_path), str(output_path), *["--channels-last"] * is_channels_last]
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    batch = torch.from_numpy(image)[None].contiguous(memory_format=layout)
    resize = partial(torch.nn.functional.interpolate, batch, (224, 224), mode="bilinear", antialias=True)
    times = [(float(subprocess.check_output(command)), measure_median_ms(resize)) for _ in range(ROUNDS)]
    np.testing.assert_allclose(np.load(output_path).astype(int), resize()[0].numpy(), atol=1)
    ours, theirs = np.min(times, axis=0)
    print(f"{layout}: {theirs / ours:.2f}x | ours {ours:.3f} ms | PyTorch {theirs:.3f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", nargs=1, help="run this instead of the `benches` package")
    command = parser.parse_args().binary or COMMAND
    with tempfile.TemporaryDirectory() as directory:
        for is_channels_last in (False, True):
            compare_layout(command, is_channels_last, Path(directory))


if __name__ == "__main__":
    main()
