"""A training step on the simulator against a framework's eager step; and memory over many steps."""

from __future__ import annotations

import argparse
import importlib
import os
import time

from harness import best_seconds, print_mean, resident_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", nargs="?", choices=("paddle", "torch"), default="paddle")
    parser.add_argument("--steps", type=int, default=1000, help="over which memory is watched")
    parser.add_argument(
        "--cpu-time", action="store_true", help="on one core, for a machine that others use too"
    )
    arguments = parser.parse_args()
    if arguments.cpu_time:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        os.environ["ORT_INTRA_OP_NUM_THREADS"] = "1"  # its threads choose their own cores
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    framework, ratios = importlib.import_module(f"{arguments.framework}_steps"), []
    for name in framework.NETS:
        rivals, peer = framework.steps(name), []
        for threads in {1, len(os.sched_getaffinity(0))}:
            framework.set_threads(threads)
            seconds = best_seconds(rivals, rounds=4, clock=clock)
            peer.append(seconds["peer"])
        ratios.append(seconds["ours"] / min(peer))
        before = resident_bytes()
        for _ in range(arguments.steps):
            rivals["ours"]()
        growth = (resident_bytes() - before) / 1e6
        print(
            f"{name:<17} eager {min(peer) * 1e3:5.1f} ms, ours {ratios[-1]:.2f}x; {growth:+.1f} MB"
        )
    print_mean(f"against {arguments.framework} at its better number of threads", ratios)


if __name__ == "__main__":
    main()
