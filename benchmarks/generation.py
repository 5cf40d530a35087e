"""Greedy tokens per second on the simulator, as a ratio to eager transformers on the same cores.

Usage: python benchmarks/generation.py [MODEL ...] [--rows 8]
"""

from __future__ import annotations

import argparse
import os
import time
from functools import partial

import torch
import transformers
from harness import best_seconds

import ipu_bridge

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
MAX_LENGTH, PROMPT_LENGTH, NEW_TOKENS = 128, 8, 32


def compare(name: str, rows: int, rounds: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None  # every text has the full length
    torch.manual_seed(0)
    prompts = torch.randint(100, 1000, (rows, PROMPT_LENGTH))

    def call(generator: object, tokens: torch.Tensor) -> partial[torch.Tensor]:
        settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
        mask = torch.ones_like(tokens)
        return partial(generator.generate, tokens, attention_mask=mask, **settings)

    make = partial(ipu_bridge.Generator, model, MAX_LENGTH, device="simulator")
    with make(batch_size=1) as single, make(batch_size=rows) as batched:
        rivals = {
            "peer": call(model, prompts[:1]),
            "ours": call(single, prompts[:1]),
            "batched": call(batched, prompts),
        }
        wanted, *texts = (rival()[0] for rival in rivals.values())
        if not all(torch.equal(text, wanted) for text in texts):
            raise SystemExit(f"{name}: the text differs from transformers'")
        # On one core, CPU time leaves out what other processes take.
        clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
        best = best_seconds(rivals, rounds, calls=1, clock=clock)
    peer, ours, together = (NEW_TOKENS / seconds for seconds in best.values())
    print(f"{name}: {ours:.1f} tokens/s, {ours / peer:.2f}x transformers' {peer:.1f}")
    print(f"  {rows} rows: {rows * together:.1f} tokens/s, {rows * together / ours:.2f}x one row")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders")
    parser.add_argument("--rows", type=int, default=8, help="the batch to compare with one row")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    for each in arguments.models:
        compare(each, arguments.rows, arguments.rounds)
