"""Compare greedy generation with transformers on the CPU: its tokens, or its speed.

    cargo build --release -p benches --features pretrained --bin generation
    python benches/peers/generation.py tokens [chat t5 whisper]
    python benches/peers/generation.py speed

Whisper's input is synthesized with espeak-ng and sox.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from scipy.io import wavfile

CHAT_MODEL, T5_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
WHISPER_MODEL = "openai/whisper-tiny"
QUESTIONS = [
    "What is the capital of France?",
    "Explain why the sky is blue, and why it turns red at sunset.",
    "Say hello.",
    "Écris un haïku sur l'été 🌞",
]
T5_PROMPTS = [
    "translate English to German: The house is wonderful.",
    "summarize: " + "The committee met on Tuesday and approved a budget for two new bridges. " * 5,
    "cola sentence: The course is jumping well.",
    "translate English to French: I would like to book a table for two people tonight.",
]
LONG_SPEECH = " ".join(
    f"On {day}, we walked along the river, and talked about the weather and the price of bread."
    for day in ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
)
SPEECHES = [
    ("en-us", "The quick brown fox jumps over the lazy dog."),
    ("en-us", LONG_SPEECH),  # over 30 seconds
    ("de", "Guten Morgen, wie geht es dir heute?"),
]
TOPICS = "rain fire salt glass music bees iron maps chess tides wool bread light ice trains tea"
MAX_CHECKED_TOKENS, TIMED_TOKENS, ROUNDS = 24, 128, 2


def run_ours(binary: Path, task: str, model: str, inputs: list[str], token_count: int) -> Any:
    command = [str(binary), task, model, *inputs, f"--tokens={token_count}"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def encode_prompts(tokenizer: Any, prompts: list[str]) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(prompts, return_tensors="pt", padding=True)
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, return_tensors="pt", padding=True
    )


def generate_expected(name: str, model_class: Any, prompts: list[str]) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = model_class.from_pretrained(name, dtype=torch.float32)
    results = []
    for prompt in prompts:
        inputs = encode_prompts(tokenizer, [prompt])
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_CHECKED_TOKENS)
        results.append(tokens[0, start:].tolist())
    return results


def synthesize_speech(directory: Path) -> list[str]:
    paths = [str(directory / f"{index}.wav") for index in range(len(SPEECHES))]
    for path, (voice, text) in zip(paths, SPEECHES, strict=True):
        raw_path = directory / "raw.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", raw_path, text], check=True)
        subprocess.run(["sox", "-R", "-G", raw_path, "-r", "16000", path], check=True)
    return paths


def transcribe_expected(paths: list[str]) -> list[list[int]]:
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER_MODEL)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER_MODEL)
    results = []
    for path in paths:
        rate, samples = wavfile.read(path)
        is_long = len(samples) > extractor.n_samples
        inputs = extractor(
            samples / 32768,
            sampling_rate=rate,
            return_tensors="pt",
            truncation=False,
            padding="longest" if is_long else "max_length",
        )
        tokens = model.generate(inputs.input_features, return_timestamps=is_long)[0].tolist()
        results.append([token for token in tokens if token < model.config.eos_token_id])
    return results


def check_tokens(binary: Path, case: str) -> bool:
    if case == "whisper":
        with tempfile.TemporaryDirectory() as directory:
            paths = synthesize_speech(Path(directory))
            expected = transcribe_expected(paths)
            actual = run_ours(binary, "transcripts", WHISPER_MODEL, paths, 0)
    else:
        name, model_class, prompts = {
            "chat": (CHAT_MODEL, transformers.AutoModelForCausalLM, QUESTIONS),
            "t5": (T5_MODEL, transformers.AutoModelForSeq2SeqLM, T5_PROMPTS),
        }[case]
        expected = generate_expected(name, model_class, prompts)
        actual = run_ours(binary, "tokens", name, prompts, MAX_CHECKED_TOKENS)
    for mode, tokens in actual.items():
        verdict = "equal" if tokens == expected else f"DIFFERENT\n{tokens}\n{expected}"
        print(f"{case}, {mode}, {[len(row) for row in expected]} tokens: {verdict}", flush=True)
    return all(tokens == expected for tokens in actual.values())


def measure_transformers(dtype: torch.dtype, prompts: list[str]) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=dtype)
    inputs, times = encode_prompts(tokenizer, prompts), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        model.generate(**inputs, min_new_tokens=TIMED_TOKENS, max_new_tokens=TIMED_TOKENS)
        times.append(time.perf_counter() - start)
    return len(prompts) * TIMED_TOKENS / min(times)


def compare_speed(binary: Path) -> None:
    prompts = [f"Write a long essay about {topic}." for topic in TOPICS.split()]
    ours = run_ours(binary, "speed", CHAT_MODEL, prompts, TIMED_TOKENS)
    # The weights are stored in bf16, which only some CPUs multiply quickly.
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    dtypes = [torch.float32, torch.bfloat16] if has_bf16 else [torch.float32]
    print(f"generated tokens per second, {TIMED_TOKENS} for each request, including the prefill")
    for mode, batch in [("alone", prompts[:1]), ("batched", prompts)]:
        theirs = max(measure_transformers(dtype, batch) for dtype in dtypes)
        speeds = f"ours {ours[mode]:.1f}, transformers {theirs:.1f}"
        print(f"{len(batch):2} requests: {speeds}, {ours[mode] / theirs:.2f}x", flush=True)
    print(f"{len(prompts)} requests against 1: {ours['batched'] / ours['alone']:.2f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare greedy generation with transformers.")
    parser.add_argument("task", choices=["tokens", "speed"])
    parser.add_argument("cases", nargs="*", help="any of chat, t5 and whisper; by default all")
    parser.add_argument("--binary", type=Path, default=Path("target/release/generation"))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.task == "speed":
        compare_speed(arguments.binary)
        return 0
    cases = arguments.cases or ["chat", "t5", "whisper"]
    results = [check_tokens(arguments.binary, case) for case in cases]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
