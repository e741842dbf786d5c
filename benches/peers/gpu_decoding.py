"""Measure which fraction of a GPU's memory bandwidth decoding reaches.

    python benches/peers/gpu_decoding.py GENERATION_BINARY

The model has the architecture of Llama 3.2 1B, with random bf16 weights. Each token reads every
weight once. The bandwidth is that of a copy in PyTorch, counting both its reads and its writes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

WIDTH, HIDDEN_WIDTH, KV_WIDTH, HEAD_DIM = 2048, 8192, 512, 64
LAYER_COUNT, VOCABULARY_SIZE = 16, 128_256
TOKEN_COUNT, MIN_BANDWIDTH_FRACTION = 256, 0.6
COPY_BYTES, COPY_COUNT = 1 << 30, 20


def write_model(directory: Path, device: str) -> int:
    """Writes the model and its tokenizer, and returns the bytes of the weights."""
    layer_shapes = {
        "input_layernorm": [WIDTH],
        "post_attention_layernorm": [WIDTH],
        "self_attn.q_proj": [WIDTH, WIDTH],
        "self_attn.k_proj": [KV_WIDTH, WIDTH],
        "self_attn.v_proj": [KV_WIDTH, WIDTH],
        "self_attn.o_proj": [WIDTH, WIDTH],
        "mlp.gate_proj": [HIDDEN_WIDTH, WIDTH],
        "mlp.up_proj": [HIDDEN_WIDTH, WIDTH],
        "mlp.down_proj": [WIDTH, HIDDEN_WIDTH],
    }
    shapes = {"embed_tokens": [VOCABULARY_SIZE, WIDTH], "norm": [WIDTH]}
    for layer in range(LAYER_COUNT):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    torch.manual_seed(0)
    weights = {
        f"model.{name}.weight": (0.02 * torch.randn(shape, device=device)).bfloat16().cpu()
        for name, shape in shapes.items()
    }
    save_file(weights, directory / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN_WIDTH,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": WIDTH // HEAD_DIM,
        "num_key_value_heads": KV_WIDTH // HEAD_DIM,
        "max_position_embeddings": 4096,
        "vocab_size": VOCABULARY_SIZE,
        "tie_word_embeddings": True,
    }
    (directory / "config.json").write_text(json.dumps(config))
    tokenizer = {
        "type": "WordPiece",
        "vocab": {str(token): token for token in range(VOCABULARY_SIZE)},
        "unk_token": "0",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    (directory / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": tokenizer}))
    return sum(weight.nbytes for weight in weights.values())


def measure_bytes_per_second() -> float:
    source = torch.zeros(COPY_BYTES, dtype=torch.uint8, device="cuda")
    destination = source.clone()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(COPY_COUNT):
        destination.copy_(source)
    torch.cuda.synchronize()
    return 2 * COPY_BYTES * COPY_COUNT / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary
    with tempfile.TemporaryDirectory() as directory:
        weight_bytes, bandwidth = write_model(Path(directory), "cuda"), measure_bytes_per_second()
        command = [binary, "speed", directory, "5", f"--tokens={TOKEN_COUNT}", "--device=cuda:bf16"]
        report = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    fraction = report["alone"] * weight_bytes / bandwidth
    print(f"{report['alone']:.0f} tokens/s, {fraction:.0%} of {bandwidth / 1e9:.0f} GB/s")
    return int(fraction < MIN_BANDWIDTH_FRACTION)


if __name__ == "__main__":
    sys.exit(main())
