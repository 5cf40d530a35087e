"""A training script, run alone or by mpiexec:  job.py FOLDER [FATE]

FATE is how the last rank ends, in the middle: "raise", "exit", "kill" or "interrupt".
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import ipu_bridge
from tests.support import normal, parse

FATES = {
    "exit": sys.exit,
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "interrupt": lambda: signal.default_int_handler(signal.SIGINT, None),
}


def main(folder, fate=""):
    text = """g (float[N, 6] x) => (y) {
        a = Gemm(x, w, b) h = Tanh(a) d = Dropout(h, ratio) y = MatMul(d, v) }"""
    own = int(os.environ.get("PMI_RANK", 0))  # ranks start apart, as fresh layers would
    weights = {"w": normal(6, 8, seed=own), "b": normal(8), "v": normal(8, 3)}
    model = parse(text, ratio=float(os.environ.get("RATIO", 0)), **weights)
    optimizer = ipu_bridge.Adam(lambda step: 0.05 / (1 + step), max_grad_norm=1)
    trainer = ipu_bridge.Trainer(
        model, loss="cross_entropy", optimizer=optimizer, device="simulator"
    )

    def batches():
        for step in range(12):
            if fate and step == 7 and trainer.rank == trainer.world_size - 1:
                FATES[fate]()
            yield trainer.shard(normal(8, 6, seed=step)), trainer.shard((np.arange(8) + step) % 3)

    trainer.fit(batches(), checkpoint=Path(folder, "state.npz"), checkpoint_every=5, progress=False)
    np.savez(Path(folder, f"weights{trainer.rank}.npz"), **trainer.weights)


if __name__ == "__main__":
    main(*sys.argv[1:])
