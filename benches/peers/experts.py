"""Benchmark mixture-of-experts layers against transformers. Run from the project root.

    python benches/peers/experts.py [LAYER ...]

`train` is an SGD step of one layer on 2,048 tokens, and `token` is one token through 12 layers. The
`experts` binary's results must match. The ratio is the best median of transformers' implementations
over ours.
"""

import argparse
import copy
import itertools
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from timing import measure_median_ms
from torch import Tensor, nn
from transformers import MixtralConfig, PreTrainedConfig, Qwen3MoeConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

EXPERTS_COMMAND = ["cargo", "run", "-q", "--release", "-p", "benches", "--bin", "experts", "--"]
WIDTH, TOKEN_COUNT, INFERENCE_LAYER_COUNT, LEARNING_RATE = 512, 2048, 12, 0.1
LAYERS: dict[str, tuple[Callable[..., nn.Module], PreTrainedConfig]] = {
    "mixtral": (
        MixtralSparseMoeBlock,
        MixtralConfig(hidden_size=WIDTH, intermediate_size=512, num_local_experts=8, num_experts_per_tok=2),
    ),
    "qwen3_moe": (
        Qwen3MoeSparseMoeBlock,
        Qwen3MoeConfig(
            hidden_size=WIDTH, moe_intermediate_size=128, num_experts=32, num_experts_per_tok=4, norm_topk_prob=True
        ),
    ),
}


def save_inputs(layers: nn.ModuleList, x: Tensor, path: Path) -> None:
    tensors = {"x": x}
    for name, weight in layers.state_dict().items():
        if name.endswith("gate_up_proj"):
            for part, half in zip(["gate", "up"], weight.chunk(2, 1)):
                tensors["layers." + name.replace("gate_up", part)] = half.contiguous()
        else:
            tensors["layers." + name] = weight
    save_file(tensors, path)


def create_peer_call(layers: nn.ModuleList, x: Tensor, train: bool, implementation: str) -> Callable[[], Tensor]:
    layers = copy.deepcopy(layers)
    for layer in layers:
        layer.experts.config._experts_implementation = implementation
    optimizer, tokens = torch.optim.SGD(layers.parameters(), LEARNING_RATE), itertools.cycle(x.split(1))

    def apply_layers(rows: Tensor) -> Tensor:
        for layer in layers:
            rows = rows + layer(rows[None])[0]
        return rows

    def train_step() -> Tensor:
        optimizer.zero_grad()
        (loss := apply_layers(x).square().sum(-1).mean()).backward()
        optimizer.step()
        return loss.detach()

    @torch.inference_mode()
    def run_next_token() -> Tensor:
        return apply_layers(next(tokens))

    return train_step if train else run_next_token


def compare_layer(name: str, train: bool, command: list[str], rounds: int, directory: Path) -> None:
    torch.manual_seed(0)
    create_layer, config = LAYERS[name]
    layers = nn.ModuleList(create_layer(config) for _ in range(1 if train else INFERENCE_LAYER_COUNT))
    for weight in layers.parameters():
        nn.init.normal_(weight, std=0.02)
    x, inputs, output = torch.randn(TOKEN_COUNT, WIDTH), directory / "in.safetensors", directory / "out.safetensors"
    save_inputs(layers, x, inputs)
    command = [*command, str(inputs), str(output), f"--top-k={config.num_experts_per_tok}", *["--train"] * train]
    # `batched_mm` copies an expert's weights for each token, so it serves only inference.
    implementations = ["eager", "grouped_mm"] + ([] if train else ["batched_mm"])
    ours, peer_times = math.inf, dict.fromkeys(implementations, math.inf)
    for _ in range(rounds):
        ours = min(ours, float(subprocess.check_output(command)))
        for implementation in implementations:
            call = create_peer_call(layers, x, train, implementation)
            call()
            torch.testing.assert_close(load_file(output)["out"], call(), rtol=1e-5, atol=1e-5)
            peer_times[implementation] = min(peer_times[implementation], measure_median_ms(call))
    peers = " | ".join(f"{implementation} {time:.2f} ms" for implementation, time in peer_times.items())
    ratio = min(peer_times.values()) / ours
    print(f"{name} {'train' if train else 'token'}: {ratio:.2f}x | ours {ours:.2f} ms | {peers}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LAYERS), metavar="LAYER")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--binary", nargs=1, help="run this instead of the `benches` package")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for name, train in itertools.product(args.names, [True, False]):
            compare_layer(name, train, args.binary or EXPERTS_COMMAND, args.rounds, Path(directory))
    return 0


if __name__ == "__main__":
    sys.exit(main())
