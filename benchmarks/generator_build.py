"""Making a generator, against one torch.onnx.export of the same model, in processor time."""

from __future__ import annotations

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import ipu_bridge


def make_generator(model: Any, rows: int) -> None:
    ipu_bridge.Generator(model, max_length=128, batch_size=rows, device="simulator").close()


def export(model: Any, rows: int) -> None:
    """The plain forward, without a cache, and without writing a file."""
    tokens = torch.ones(rows, 4, dtype=torch.long)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    torch.onnx.export(model, kwargs=inputs, dynamo=True, verbose=False)


def seconds_of(rival: Any, name: str, rows: int) -> float:
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    start = time.process_time()
    rival(model, rows)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    best = dict.fromkeys((make_generator, export), float("inf"))
    # A process for each run, since torch keeps tables and traces from an earlier export.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for rival in list(best) * given.rounds:
            seconds = pool.submit(seconds_of, rival, given.model, given.batch_size).result()
            best[rival] = min(best[rival], seconds)
    ours, peer = best.values()
    print(f"{given.model}: {ours:.1f} s, {ours / peer:.2f}x the export's {peer:.1f} s")


if __name__ == "__main__":
    main()
